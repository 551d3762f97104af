# @package _global_
# One epoch, with the time of each of Lightning's hooks in fit-profile.txt.
test: false
debug:
  profiler: true
trainer:
  max_epochs: 1
