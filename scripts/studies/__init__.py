"""The study: every family on every simulated system, over several seeds, and the table of its results."""
