# Adapts a raw checkpoint to a dataset by deterministic training: the Poseidon column of the paper's Table 4.
extends: [parts/poseidon, parts/from_checkpoint]
steps: 100000
batch: 64
backbone_rate: 1.0e-4
noise_rate: 1.0e-4  # that of new end layers
epochs: 200
