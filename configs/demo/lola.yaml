# Lola in pixel space. A window is one given frame and the next, and each token spans both.
model:
  transformer: {patch: [2, 8, 8], width: 128, blocks: 3, heads: 4, embedding: 32, dropout: 0.0}
  window: 2
  mask: {rate: 0.0, forward: 1.0}

base: {steps: 3000, batch: 16, backbone_rate: 4.0e-3, weight_decay: 0.05, warmup: 5, validate_every: 1000}

# The deterministic fine-tuning takes these too, with batch x members windows per step: equal compute.
retrofit:
  {steps: 1000, batch: 4, members: 4, backbone_rate: 1.0e-3, noise_rate: 1.0e-2, weight_decay: 0.05, warmup: 5, validate_every: 250}
