# 342 GB, 512x128. With `pip install the_well`, and then well=WELL:
#   the-well-download --base-path WELL --dataset rayleigh_benard
parts:
  - rayleigh_benard
