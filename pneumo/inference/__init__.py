"""Run a trained model: predictions, out-of-distribution detection, heatmaps and ONNX export."""
