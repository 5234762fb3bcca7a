# Table 6.
extends: [paper/halfwalrus/retrofit, parts/deterministic]
batch: 2
backbone_rate: 1.0e-5

datasets:
  viscoelastic_instability*: {backbone_rate: 5.0e-4}
