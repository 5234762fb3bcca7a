# The Poseidon column of the paper's Table 5. Datasets that it lacks take the Rayleigh-Benard rates given here.
# The table prints 200 epochs, but its sample count and Table 10 imply 100.
steps: 50000
batch: 16
members: 4
backbone_rate: 5.0e-5
noise_rate: 1.0e-4
betas: [0.9, 0.999]
eps: 1.0e-10
weight_decay: 1.0e-4
clip: 5.0
schedule: inverse_sqrt
epochs: 100
warmup: 10
cooldown: 10

# By the `dataset_name` in the files.
datasets:
  euler_multi_quadrants*: {noise_rate: 5.0e-4}
  shear_flow: {backbone_rate: 5.0e-6, noise_rate: 5.0e-5}
