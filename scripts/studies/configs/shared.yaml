# A cell's settings are its family's in the demo, then these, then those under families/ and systems/.
data: {train: 32, valid: 32, test: 32, frames: 160, test_frames: 22, grid: 32}

# Walrus needs two frames, so all are given two and scored on the same twenty.
scoring: {members: 16, start: 2, perturbation: 0.1, symmetries: false}

# Each is a row of the table: a named recipe over `retrofit`, and any further changes, on the compute of `retrofit`.
recipes:
  paper: {recipe: paper}
  ours: {recipe: calibrated}
