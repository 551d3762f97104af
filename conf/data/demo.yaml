defaults: [_base, _self_]

demo:
  patients: 900
  seed: 0
  sites: 1 # up to 4, which differ in appearance and prevalence: north, south, east, west
  masks: lungs # what model=unet learns: lungs or opacities
