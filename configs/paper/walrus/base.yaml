# Tables 2 and 4. The paper names no augmentation for it.
extends: parts/walrus
weighting: equal
data: ???
family: walrus
model: {width: 1088, blocks: 8, heads: 16, inner: 352, history: 6, drop_path: 0.05}
augment: none
steps: 400000
batch: 8
backbone_rate: 1.0e-3
epochs: 200
warmup: 10
cooldown: 10
