# Section E.3. At its batch of 256, half the retrofit's steps give the four times as many samples that it states.
extends: [paper/lola/retrofit, parts/deterministic]
diffusion: {schedule: log_logit, sigma_min: 1.0e-3, sigma_max: 1.0e+3, steps: 16, order: 3}
steps: 25600
batch: 256
backbone_rate: 5.0e-4
noise_rate: 5.0e-4
