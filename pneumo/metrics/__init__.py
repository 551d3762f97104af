"""Statistics on arrays: metrics, confidence intervals, calibration and thresholds. It does not import torch."""
