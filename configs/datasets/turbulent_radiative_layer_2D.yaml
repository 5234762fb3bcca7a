# 6.9 GB, 128x384: the one to start with.
#   the-well-download --base-path WELL --dataset turbulent_radiative_layer_2D
parts:
  - turbulent_radiative_layer_2D
