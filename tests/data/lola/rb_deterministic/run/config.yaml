dataset:
  name: rayleigh_benard
  fields: [buoyancy, pressure, velocity_x, velocity_y]
  transform: {}
  stats:
    mean: [0.38, 0.01, 0.0, 0.0]
    std: [0.25, 0.15, 0.21, 0.18]
  param_names: [rayleigh, prandtl, bc00, bc01, bc10, bc11]
  augment: [log_scalars]
surrogate: {arch: vit, channels: 3, spatial: 3, label_features: 6, emb_features: 16, hid_channels: 32, hid_blocks: 2, ffn_factor: 4,
  attention_heads: 2, qk_norm: true, rope: true, patch_size: 1, dropout: 0.05}
trajectory:
  length: 5
  stride: 1
  context: {lmbda: 1.0, rho: 0.66, atleast: 1}
ae_run: /elsewhere/autoencoder_run
