ae:
  pix_channels: 5
  lat_channels: 4
  hid_channels: [6, 8, 10, 12]
  hid_blocks: [1, 1, 1, 2]
  attention_heads: {3: 2}
  saturation: softclip2
dataset:
  fields: [energy, density, pressure, momentum_x, momentum_y]
  stats:
    mean: [1.2, 0.6, 0.58, 0.0, 0.0]
    std: [0.51, 0.27, 0.29, 0.53, 0.52]
