# The Walrus column of the paper's Table 5. Datasets that it lacks take the Rayleigh-Benard rates given here.
extends: parts/walrus
steps: 100000
batch: 2
members: 4
backbone_rate: 5.0e-5
noise_rate: 1.0e-4
epochs: 50
warmup: 5
cooldown: 5

# By the `dataset_name` in the files.
datasets:
  shear_flow: {backbone_rate: 1.0e-4, noise_rate: 5.0e-4}
