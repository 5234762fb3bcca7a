# Table 3's Lola, from scratch in a trained autoencoder's latent space.
family: lola
checkpoint: null
autoencoder: ???
model:
  transformer: {patch: [1, 1, 1], width: 1024, blocks: 16, heads: 8, embedding: 256, dropout: 0.05}
  label: {scalars: all, logged: [rayleigh, prandtl, rho0]}

datasets:
  euler_multi_quadrants*: {time_stride: 4}  # as the published runs appear to have
