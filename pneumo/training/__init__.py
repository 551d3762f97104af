"""From a config to a finished run. train.py is the main path."""
