dataset:
  fields: [a, b]
  stats:
    mean: [0.1, -0.2]
    std: [0.5, 0.7]
  transform: {}
  augment: [log_scalars]
surrogate: {channels: 3, spatial: 2, emb_features: 8, hid_channels: 16, hid_blocks: 2, attention_heads: 2, patch_size: 2,
  label_features: 0, ffn_factor: 2}
trajectory: {length: 4, stride: 1}
