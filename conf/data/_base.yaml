root: null # a directory, a label table or a MedMNIST .npz; or a list of them, one per site
size: null # the input size; each model preset sets it
crop: null # lungs or none; by default, none for a U-Net and lungs for every other model
early_size: null # a smaller input for the first 70% of the epochs
batch_size: 32
positive: null # the positive class, if the class names are ambiguous
patient_pattern: null # a regular expression over the path; its first group is the patient
patient_ids: null # shared or per_site: whether equal IDs at two sites are one person
columns: # the label table's column names, if they are not detected
  {path: null, label: null, patient: null, split: null, site: null, view: null, sex: null, age: null, finding: null,
   mask: null, x: null, y: null, width: null, height: null, xmax: null, ymax: null}
labels: {} # data.labels.Nomal=NORMAL renames a label, =null excludes it, and X=X makes X a class
label: null # `cause` takes bacterial and viral from Kermany's file names
findings: [] # several findings at once, as in [Pneumonia,Effusion], or `all`; boxes belong to the first
images: null # a directory of DICOM files, joined to the label table by accession number or UID
laterals: drop # or keep
uncertain: drop # or positive, or negative
other_findings: negative # or drop: images with another disease and no pneumonia
subgroups: [] # additional label table columns to stratify the results by
readers: [] # label table columns with the labels of human readers
sites: {} # the keys above for one root, as in data.sites.rsna.columns.path=File
source:
  _target_: null # a function that returns a label table as a DataFrame
split: patients # or random_images: all images pooled and split at random, without a test set, so that patients leak
balance_views: true # false ignores AP and PA in sampling, the monitored metrics, calibration and the threshold
test_site: null # hold out this site as the test set
split_from: null # a run whose split is kept
split_seed: 0
val_share: 0.2
test_share: 0.2 # only where the data has no test set
train_share: 1.0
fold: 0 # the index of the patient partition that is the validation set
skip_unreadable: false
