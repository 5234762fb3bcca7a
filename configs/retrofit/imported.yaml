# For a PyTorch module of any architecture. The paper has no such column; the optimiser is Lola's.
extends: parts/lola
steps: 10000
batch: 16
members: 4
backbone_rate: 1.0e-4
noise_rate: 1.0e-3
epochs: 100
warmup: 5
