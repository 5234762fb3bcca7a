# The optimiser of every Walrus run in Tables 4 to 6. The paper leaves betas and eps to upstream's code.
betas: [0.9, 0.999]
eps: 1.0e-10
weight_decay: 1.0e-4
clip: 10.0
schedule: inverse_sqrt
