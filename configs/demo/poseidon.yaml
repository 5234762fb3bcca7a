# Two levels, of 8x8 and 4x4 tokens.
model: {size: 32, patch: 4, width: 48, depths: [1, 2], heads: [2, 4], skips: [0, 0], window: 4, mlp_ratio: 2.0, conditioned: false}

base: {steps: 2400, batch: 16, backbone_rate: 4.0e-3, weight_decay: 0.05, warmup: 5, validate_every: 1000}

# The deterministic fine-tuning takes these too, with batch x members windows per step: equal compute.
retrofit:
  {steps: 800, batch: 4, members: 4, backbone_rate: 1.0e-3, noise_rate: 1.0e-2, weight_decay: 0.05, warmup: 5, validate_every: 250}
