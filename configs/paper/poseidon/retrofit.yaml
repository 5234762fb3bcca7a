# Table 5, with Algorithm 5 as printed, in all blocks: only that gives Table 3's count.
extends: [retrofit/poseidon, parts/from_checkpoint]
weighting: equal
noise: {features: 32, blocks: all}
model: {noise_form: paper}
augment: none
