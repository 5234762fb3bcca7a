"""PyTorch checkpoints to simulators, and back. Both ways need the `convert` extra."""

from jaxretro.converters.converting import Converter, convert
from jaxretro.converters.exporting import ExportPlan, WeightFile, export
from jaxretro.converters.importing import from_torch
from jaxretro.converters.returning import to_torch
from jaxretro.converters.source import Source
from jaxretro.converters.table import Row

__all__ = ["Converter", "ExportPlan", "Row", "Source", "WeightFile", "convert", "export", "from_torch", "to_torch"]
