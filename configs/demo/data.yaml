# With any backbone beside this file, the demo is sized for five minutes on two CPU cores.
data: {train: 32, valid: 8, test: 32, frames: 160, test_frames: 21, grid: 32}
