# Table 5.
extends: [retrofit/lola, parts/from_checkpoint]
noise: {features: 32, blocks: all}
augment: upstream
