# Table 5.
extends: [paper/poseidon/retrofit, parts/deterministic]
batch: 64
backbone_rate: 5.0e-5
