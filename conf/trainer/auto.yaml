# These are passed to Lightning's Trainer; add others with +trainer.NAME=VALUE.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: auto # mixed only where the hardware has it
max_epochs: null # exactly this many passes over the training set; by default, the preset's default_epochs
# Not passed to Lightning: on a small set, the epoch count is raised until the network has seen this many images in total.
# It defaults to 0 where max_epochs is set.
min_samples: 4800
