"""The built-in model families. A checkpoint can name these and nothing else."""

from jaxretro.backbones.lola import Lola, LolaConfig

#: Each family's simulator, built as `cls(config, binding, rngs)`, and the type of its config.
FAMILIES = {"lola": (Lola, LolaConfig)}
