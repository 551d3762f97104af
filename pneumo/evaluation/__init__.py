"""Evaluation in two stages: `predict.predict_splits` runs a model, and `metrics.compute_metrics` needs no model."""
