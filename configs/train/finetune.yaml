# Deterministic fine-tuning on the compute of a retrofit: the settings of the run `match`, with batch x members windows.
extends: parts/from_checkpoint
match: ???
