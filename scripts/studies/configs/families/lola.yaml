# In a latent space of 8x8x8, which makes 4x4 tokens. The seeds of one system share the autoencoder.
autoencoder:
  model:
    autoencoder: {latent_channels: 8, widths: [8, 16, 32], blocks: [0, 0, 1], heads: [0, 0, 0], periodic: true}
    dropout: 0.0
  train: {steps: 1500, batch: 8, backbone_rate: 5.0e-3, warmup: 5}

model:
  transformer: {patch: [2, 2, 2]}
  label: {scalars: all, logged: [reynolds]}

base: {steps: 2400, copies: 8}
retrofit: {steps: 600, copies: 8}

diffusion:
  model: {steps: 16, order: 3, shift: -1.0}  # these latents have a standard deviation of about 0.4
  changes: {backbone_rate: 3.0e-3}
