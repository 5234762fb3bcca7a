dataset:
  name: rayleigh_benard
  fields: [buoyancy, pressure, velocity_x, velocity_y]
  stats:
    mean: [0.38, 0.01, 0.0, 0.0]
    std: [0.25, 0.15, 0.21, 0.18]
  augment: [log_scalars]
denoiser: {channels: 3, spatial: 3, label_features: 6, emb_features: 16, hid_channels: 32, hid_blocks: 2, attention_heads: 4,
  dropout: 0.05, masked: true, schedule: {name: log_logit, sigma_min: 0.001, sigma_max: 1000.0}}
trajectory: {length: 5, stride: 1}
