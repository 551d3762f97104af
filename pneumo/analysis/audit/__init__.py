"""Check labeled data for duplicates, leaks and shortcuts, before any training."""
