# The Walrus column of the paper's Table 5. Datasets that it lacks take the Rayleigh-Benard rates given here.
steps: 100000
batch: 2
members: 4
backbone_rate: 5.0e-5
noise_rate: 1.0e-4
betas: [0.9, 0.999]
eps: 1.0e-10
weight_decay: 1.0e-4
clip: 10.0
schedule: inverse_sqrt
epochs: 50
warmup: 5
cooldown: 5

# By the `dataset_name` in the files.
datasets:
  shear_flow: {backbone_rate: 1.0e-4, noise_rate: 5.0e-4}
