# Table 5.
extends: [retrofit/walrus, parts/from_checkpoint]
weighting: equal
noise: {features: 32, blocks: all}
augment: none
