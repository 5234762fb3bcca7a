dataset:
  fields: [a, b]
  stats:
    mean: [0.1, -0.2]
    std: [0.5, 0.7]
  transform: {1: log_eps}
  augment: [log_scalars]
surrogate: {channels: 3, spatial: 4, emb_features: 8, hid_channels: 12, hid_blocks: 2, attention_heads: 4, rope: false,
  qk_norm: false, label_features: 7}
trajectory: {length: 5, stride: 1}
