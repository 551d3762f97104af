monitor: val/loss # any logged metric; for both EarlyStopping and the best checkpoint
mode: null # min or max; by default, min if the name after the last slash has the word loss or error
patience: 20 # a one-cycle schedule improves late in training
extra: {} # additional Lightning callbacks by name, each with a _target_
