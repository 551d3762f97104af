defaults: [_base, _self_]

root: ${oc.env:PNEUMO_DATA,null}
download: # used when there is no root
  url: https://data.mendeley.com/public-files/datasets/rscbjbr9sj/files/f12eaf6d-6023-432f-acc9-80c9d7393433/file_downloaded
  sha256: 13efc055629733dbab07877f8b3c9f81097840dbcdaa326a8542322c2281ce36
