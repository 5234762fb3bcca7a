"""Poseidon's folders, as `transformers` saves them, to a simulator."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from jaxretro.backbones import blank
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.converters.record import restored
from jaxretro.converters.table import filled
from jaxretro.converters.torch_file import read_state_dict
from jaxretro.errors import InputError
from jaxretro.settings import parse

CONFIG = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
#: Upstream's key for each of our settings that it has.
RENAMED = {
    "inputs": "num_channels",
    "outputs": "num_out_channels",
    "size": "image_size",
    "patch": "patch_size",
    "width": "embed_dim",
    "depths": "depths",
    "heads": "num_heads",
    "skips": "skip_connections",
    "window": "window_size",
    "mlp_ratio": "mlp_ratio",
    "qkv_bias": "qkv_bias",
    "positions": "use_absolute_embeddings",
    "conditioned": "use_conditioning",
    "epsilon": "layer_norm_eps",
    "residual": "learn_residual",
    "drop_path": "drop_path_rate",
}


class Scot(BaseModel):
    """What we read from `config.json`. Absent keys take upstream's defaults, which are not the released sizes."""

    image_size: int = 224
    patch_size: int = 4
    num_channels: int = 3
    num_out_channels: int = 1
    embed_dim: int = 96
    depths: list[int] = [2, 2, 6, 2]
    num_heads: list[int] = [3, 6, 12, 24]
    skip_connections: list[int]
    window_size: int = 7
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    drop_path_rate: float = 0.1
    hidden_act: Literal["gelu"] = "gelu"
    use_absolute_embeddings: bool = False
    layer_norm_eps: float = 1e-5
    residual_model: Literal["convnext"] = "convnext"
    use_conditioning: bool = False
    learn_residual: bool = False

    def translate(self) -> dict[str, Any]:
        values = {own: getattr(self, key) for own, key in RENAMED.items()}
        per_level = {key: values[key][: len(self.depths)] for key in ("heads", "skips")}
        return values | per_level | {"residual": self.learn_residual and self.use_conditioning}


def convert_poseidon(source: Path, lead_time: float | None = None) -> Poseidon:
    folder = source if source.is_dir() else source.parent
    try:
        values = json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / CONFIG} is not valid JSON: {error}") from None
    if not isinstance(values, dict) or "skip_connections" not in values:
        raise InputError(f"{folder / CONFIG} does not describe Poseidon's ScOT: it has no skip_connections")
    model, binding = restored(folder, parse(Scot, values, folder / CONFIG).translate(), None, lead_time=lead_time)
    config = parse(PoseidonConfig, model, folder / CONFIG)
    weights = next((path for path in (source, *(folder / name for name in WEIGHT_FILES)) if path.is_file()), None)
    if weights is None:
        raise InputError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}")
    sim = blank(Poseidon, config, binding or raw_binding(config), None)
    return filled(sim, {weights: (list(poseidon_rows(config)), read_state_dict(weights))})
