"""Any PyTorch module, as the graph of operations that `jaxretro.converters.from_torch` captured."""

from jaxretro.backbones.imported.config import ImportedConfig, Site, Weight
from jaxretro.backbones.imported.simulator import Imported
from jaxretro.core.family import Family

IMPORTED = Family(
    name="imported",
    simulator=Imported,
    config=ImportedConfig,
    retrofit_defaults={"extends": "retrofit/imported"},
    converter="jaxretro.converters.well_baselines:CONVERTER",
    exporter="jaxretro.converters.imported_export:plan_imported",
    reconfigure=Imported.reconfigure,
    summary=Imported.summary,
    origin="jaxretro.converters.from_torch, or `jaxretro convert --model`",
)

__all__ = ["Imported", "ImportedConfig", "Site", "Weight"]
