# Table 6. Datasets that it lacks take the Rayleigh-Benard rates given here.
extends: paper/walrus/retrofit
batch: 1
members: 2
backbone_rate: 1.0e-5
noise_rate: 1.0e-4

datasets:
  turbulent_radiative_layer_2D: {backbone_rate: 1.0e-4, noise_rate: 1.0e-3}
  viscoelastic_instability*: {backbone_rate: 1.0e-4, noise_rate: 5.0e-4}
