"""What `evaluate`, `audit` and `compare` find."""
