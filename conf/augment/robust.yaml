# For images that are cropped to the lungs: moderate geometric and strong intensity augmentation.
defaults: [none, _self_]
min_area: 0.25
max_area: 1.1
max_aspect: 1.5
flip: true
rotation: 12.0
brightness: 0.15
contrast: 0.2
gamma: 0.6
sharpness: 1.0
noise: 0.04
local_contrast: 0.5
uneven_light: 0.05
