"""From a live PyTorch module to a graph of our operations. Only `from_torch` imports this, once it has found torch."""
