# Patches of 8 give 4x4 tokens.
model:
  {width: 96, blocks: 3, heads: 4, hidden: 192, inner: 32, dimensions: [2], history: 2, patch: 8, jitter: false,
   normalisation: dataset, drop_path: 0.0, unscored_frames: 0}

base: {steps: 1800, batch: 16, backbone_rate: 4.0e-3, weight_decay: 0.05, clip: 10.0, warmup: 5, validate_every: 1000}

# The deterministic fine-tuning takes these too, with batch x members windows per step: equal compute.
retrofit:
  {steps: 600, batch: 4, members: 4, backbone_rate: 1.0e-3, noise_rate: 1.0e-2, weight_decay: 0.05, clip: 10.0, warmup: 5,
   validate_every: 250}
