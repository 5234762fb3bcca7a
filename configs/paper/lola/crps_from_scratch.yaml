# Table 20: the CRPS model, as long as the retrofit but from random weights. The paper gives no rates of its own for it.
extends: [paper/lola/retrofit, parts/lola_model]
