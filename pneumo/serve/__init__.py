"""`pneumo serve`: a prediction page and an HTTP API for one model."""
