# Upstream's, on the datasets that it was chosen for. Others keep the default.
datasets:
  rayleigh_benard: &upstream {augment: upstream}
  euler_multi_quadrants*: *upstream
  shear_flow: *upstream
