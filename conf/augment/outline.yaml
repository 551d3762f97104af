# For segmentation: the whole chest stays in view, with varied geometry and intensity.
defaults: [strong, _self_]

min_area: 0.45
max_area: 1.3
rotation: 15.0
gamma: 0.6
sharpness: 1.0
noise: 0.03
