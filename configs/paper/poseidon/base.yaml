# Table 4, from the converted Poseidon-L of Table 3. The paper names no augmentation for it.
extends: adapt
weighting: equal
augment: none
