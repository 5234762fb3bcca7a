"""Shipped settings, as YAML."""
