# Tables 3 and 4.
extends: [parts/lola, parts/lola_model, parts/lola_augmentation]
weighting: equal
data: ???
steps: 262144
batch: 256
backbone_rate: 1.0e-4
epochs: 4096
warmup: 0

datasets:
  shear_flow: {steps: 1048576, batch: 64}
