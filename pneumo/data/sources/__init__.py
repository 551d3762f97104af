"""List the image files and labels of directories, label tables, archives and synthetic data."""
