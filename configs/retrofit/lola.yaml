# The Lola column of the paper's Table 5. Datasets that it lacks take the Rayleigh-Benard rates given here.
extends: parts/lola
steps: 51200
batch: 32
members: 4
backbone_rate: 1.0e-4
noise_rate: 3.0e-4
epochs: 100
warmup: 10

# By the `dataset_name` in the files.
datasets:
  euler_multi_quadrants*: {backbone_rate: 3.0e-5, noise_rate: 1.0e-4}
  shear_flow: {noise_rate: 3.0e-3}
