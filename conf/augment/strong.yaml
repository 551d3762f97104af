defaults: [none, _self_]

min_area: 0.08
max_aspect: 1.6
flip: true
rotation: 10.0
brightness: 0.3
contrast: 0.3
gamma: 0.4
edges: 0.4
