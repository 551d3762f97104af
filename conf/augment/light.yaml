defaults: [none, _self_]

min_area: 0.7
max_aspect: 1.15
flip: true
rotation: 10.0
brightness: 0.1
contrast: 0.1
