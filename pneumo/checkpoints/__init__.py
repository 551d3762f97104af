"""Checkpoints, model metadata and run directories, with their migrations."""
