"""Read data sources into a sample table and a pixel cache, split them by patient, and serve batches."""
