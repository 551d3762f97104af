_target_: null # a custom transform, applied to each batch after the augmentation below
min_area: 1.0 # of the crop
max_area: 1.0 # above 1, the image is zoomed out
max_aspect: 1.0 # of the crop, which is then stretched to a square
flip: false
rotation: 0.0 # degrees
brightness: 0.0
contrast: 0.0
gamma: 0.0 # the exponent lies within exp(±gamma)
sharpness: 0.0 # -1 is a 3×3 blur, +1 the opposite
noise: 0.0
local_contrast: 0.0 # the fraction of images that get CLAHE or histogram equalization
uneven_light: 0.0 # the amplitude of a smooth brightness variation across the image
glare: 0.0 # the fraction of images with a bright spot, as in a photograph of a screen
edges: 0.0 # the fraction of images whose borders are masked, by up to a tenth
