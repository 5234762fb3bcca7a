# What HalfWalrus is pre-trained on (the paper's appendix C). For each part:
#   the-well-download --base-path WELL --dataset PART
parts:
  - acoustic_scattering_maze
  - acoustic_scattering_discontinuous
  - gray_scott_reaction_diffusion
  - rayleigh_benard
  - shear_flow
  - turbulent_radiative_layer_2D
  - helmholtz_staircase
  - viscoelastic_instability
