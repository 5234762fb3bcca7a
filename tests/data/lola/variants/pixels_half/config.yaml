dataset:
  fields: [a, b]
  stats:
    mean: [0.1, -0.2]
    std: [0.5, 0.7]
  transform: {0: log, 1: arcsinh}
  augment: [log_scalars]
surrogate:
  channels: 2
  spatial: 3
  emb_features: 8
  hid_channels: 16
  hid_blocks: 3
  attention_heads: 2
  arch: vit_with_noise
  patch_size: [1, 4, 2]
  noise_emb_features: 5
  noise_layers: half
  label_features: 5
trajectory: {length: 5, stride: 1}
