# 547 GB, 256x512. Most held-out trajectories are reported to be copies of training ones; `jaxretro inspect` finds them.
#   the-well-download --base-path WELL --dataset shear_flow
parts:
  - shear_flow
