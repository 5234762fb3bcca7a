# 66 GB, 512x512. It is reported to repeat some frames; `jaxretro inspect` finds them.
#   the-well-download --base-path WELL --dataset viscoelastic_instability
parts:
  - viscoelastic_instability
