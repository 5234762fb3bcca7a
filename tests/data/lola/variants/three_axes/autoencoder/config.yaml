ae:
  pix_channels: 2
  lat_channels: 3
  spatial: 3
  hid_channels: [4, 4]
  hid_blocks: [1, 1]
  periodic: true
  saturation: tanh
  ffn_factor: 2
  attention_heads: {1: 2}
