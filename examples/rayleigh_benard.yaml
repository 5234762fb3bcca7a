# A small deterministic Walrus for the data of scripts/rayleigh_benard.py. Patches of 8 give 8x4 tokens.
family: walrus
model:
  {width: 96, blocks: 3, heads: 4, hidden: 192, inner: 32, dimensions: [2], history: 2, patch: 8, jitter: false,
   normalisation: dataset, drop_path: 0.0, unscored_frames: 0}

precision: mixed
steps: 4000
batch: 8
backbone_rate: 4.0e-3
weight_decay: 0.05
clip: 10.0
warmup: 5
