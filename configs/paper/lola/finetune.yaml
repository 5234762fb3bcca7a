# Table 5.
extends: [paper/lola/retrofit, parts/deterministic]
batch: 128
backbone_rate: 3.0e-5
warmup: 0
