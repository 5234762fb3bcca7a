ae:
  pix_channels: 4
  lat_channels: 3
  spatial: 2
  hid_channels: [6, 10, 12]
  hid_blocks: [1, 2, 1]
  attention_heads: {}
  saturation: softclip2
dataset:
  fields: [buoyancy, pressure, velocity_x, velocity_y]
  stats:
    mean: [0.38, 0.01, 0.0, 0.0]
    std: [0.25, 0.15, 0.21, 0.18]
