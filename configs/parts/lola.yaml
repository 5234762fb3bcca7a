# The optimiser of every Lola run in Tables 4 and 5.
betas: [0.9, 0.99]
weight_decay: 0.0
clip: 1.0
schedule: cosine
