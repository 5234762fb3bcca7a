# Adapts a raw checkpoint to a dataset by deterministic training: the Poseidon column of the paper's Table 4.
checkpoint: ???
data: ???
steps: 100000
batch: 64
backbone_rate: 1.0e-4
noise_rate: 1.0e-4  # that of new end layers
betas: [0.9, 0.999]
eps: 1.0e-10
weight_decay: 1.0e-4
clip: 5.0
schedule: inverse_sqrt
epochs: 200
warmup: 10
cooldown: 10
