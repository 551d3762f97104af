"""The typed config, and the construction of objects from it."""
