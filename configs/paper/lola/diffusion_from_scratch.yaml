# Table 21.
extends: [paper/lola/diffusion, parts/lola_model]
