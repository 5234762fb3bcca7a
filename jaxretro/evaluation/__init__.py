"""Scoring simulators over a dataset, and the report."""
