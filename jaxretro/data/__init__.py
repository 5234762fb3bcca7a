"""Datasets in The Well's format: reading, batching, writing and simulating."""
