ae:
  pix_channels: 2
  lat_channels: 3
  spatial: 1
  hid_channels: [4, 4]
  hid_blocks: [0, 2]
  saturation: rmsnorm
