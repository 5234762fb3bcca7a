# Table 5.
extends: [retrofit/lola, parts/from_checkpoint, parts/lola_augmentation]
weighting: equal
noise: {features: 32, blocks: all}
