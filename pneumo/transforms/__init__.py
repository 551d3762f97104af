"""Image transforms: preprocessing, the lung crop, augmentation and perturbations."""
