"""The built-in families. Each package holds its networks, its simulator and its `Family` record."""
