dataset:
  name: euler_all
  fields: [energy, density, pressure, momentum_x, momentum_y]
  transform: {0: log1p, 1: log1p, 2: log1p}
  stats:
    mean: [1.2, 0.6, 0.58, 0.0, 0.0]
    std: [0.51, 0.27, 0.29, 0.53, 0.52]
surrogate: {arch: vit, channels: 4, spatial: 3, label_features: 5, emb_features: 12, hid_channels: 24, hid_blocks: 2, ffn_factor: 4,
  attention_heads: 3, qk_norm: true, rope: true, patch_size: 1, dropout: 0.05}
trajectory:
  length: 5
  stride: 4
  context: {lmbda: 1.0, rho: 0.66, atleast: 1}
ae_run: /elsewhere/autoencoder_run
