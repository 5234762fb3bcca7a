# Tables 2 and 6. Its 5.12M samples are steps of 64 (8 on each of 8 GPUs), 500 to an epoch.
# Rotations, strides and equal shares of the datasets are those of Walrus's own pre-training, which the paper follows.
extends: paper/walrus/base
dataset: halfwalrus_mixture
model: {blocks: 30}
max_stride: 5
balance: true
steps: 80000
batch: 64
backbone_rate: 1.0e-4
epochs: 160

datasets:
  halfwalrus_mixture: {augment: rotations}
