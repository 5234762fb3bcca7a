# Table 5.
extends: [paper/walrus/retrofit, parts/deterministic]
batch: 8
backbone_rate: 5.0e-5
