# Beyond the paper, over the family's settings: a last stage on rollouts, a spectral term, and averaged weights.
unroll: 3
unroll_share: 0.4
spectral: 1.0
fairness: 0.95
ema: 0.999
