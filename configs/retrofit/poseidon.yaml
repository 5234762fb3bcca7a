# The Poseidon column of the paper's Table 5. Datasets that it lacks take the Rayleigh-Benard rates given here.
# The table prints 200 epochs, but its sample count and Table 10 imply 100.
extends: parts/poseidon
steps: 50000
batch: 16
members: 4
backbone_rate: 5.0e-5
noise_rate: 1.0e-4
epochs: 100

# By the `dataset_name` in the files.
datasets:
  euler_multi_quadrants*: {noise_rate: 5.0e-4}
  shear_flow: {backbone_rate: 5.0e-6, noise_rate: 5.0e-5}
