augment: {rolls: [x]}  # the forcing varies along y
