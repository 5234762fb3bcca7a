"""Rolling ensembles out, into arrays or files."""
