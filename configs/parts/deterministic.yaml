# Turns a retrofit's settings into those of plain fine-tuning.
noise: null
members: 1
