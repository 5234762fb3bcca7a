# Poseidon is trained by Walrus's code (Tables 4 and 5).
extends: parts/walrus
clip: 5.0
warmup: 10
cooldown: 10
