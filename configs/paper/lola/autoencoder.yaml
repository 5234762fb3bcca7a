# Upstream's f32c16 autoencoder, with its sample count, fields and scales. Its optimiser is PSGD; the rate here is a
# usual one for AdamW, and has not been tuned at this size.
extends: [parts/lola, parts/lola_augmentation]
weighting: equal
data: ???
family: lola_autoencoder
model:
  autoencoder:
    latent_channels: 16
    widths: [64, 128, 256, 512, 768, 1024]
    blocks: [3, 3, 3, 3, 3, 3]
    heads: [0, 0, 0, 0, 0, 0]
steps: 262144
batch: 64
backbone_rate: 1.0e-4
epochs: 1024
warmup: 4

datasets:
  rayleigh_benard:
    model:
      channels:
        - {name: buoyancy, mean: 0.38, std: 0.25}
        - {name: pressure, mean: 0.01, std: 0.15}
        - {name: velocity_x, std: 0.21}
        - {name: velocity_y, std: 0.18}
  shear_flow:
    model:
      channels:
        - {name: tracer, std: 0.36}
        - {name: pressure, std: 0.08}
        - {name: velocity_x, std: 0.40}
        - {name: velocity_y, std: 0.10}
  euler_multi_quadrants*:
    model:
      autoencoder: {heads: [0, 0, 0, 0, 0, 8]}  # as the published runs appear to have, like the noise
      latent_noise: 0.01
      channels:
        - {name: energy, transform: log1p, mean: 1.20, std: 0.51}
        - {name: density, transform: log1p, mean: 0.60, std: 0.27}
        - {name: pressure, transform: log1p, mean: 0.58, std: 0.29}
        - {name: momentum_x, std: 0.53}
        - {name: momentum_y, std: 0.52}
