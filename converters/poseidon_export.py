"""A Poseidon as the folder that `ScOT.from_pretrained` loads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, by
from jaxretro._util.settings import unparse
from jaxretro.backbones.poseidon import Poseidon
from jaxretro.backbones.poseidon.simulator import raw_binding
from jaxretro.converters.branch import EnsemblePlan, Hook, head_name, rollout_fields
from jaxretro.converters.config_table import Key, to_theirs
from jaxretro.converters.exporting import ExportPlan, WeightFile
from jaxretro.converters.poseidon import CONFIG, WEIGHT_FILES
from jaxretro.converters.poseidon_config import SCOT
from jaxretro.converters.poseidon_keys import poseidon_rows

_MOST_LEVELS = 4


def plan_poseidon(sim: Poseidon, out: Path) -> ExportPlan:
    config, binding, ours = sim.config, sim.binding, unparse(sim.config)
    if config.levels > _MOST_LEVELS:
        raise InputError(f"upstream's Poseidon has at most {_MOST_LEVELS} levels, and this one has {config.levels}")
    if config.grid[0] != config.grid[1]:
        raise InputError(f"upstream's Poseidon takes square grids only, and this one takes {by(config.grid)}")
    mapped = {key.ours for key in SCOT.values() if isinstance(key, Key)}
    plan = ExportPlan(
        weights={WEIGHT_FILES[0]: WeightFile(list(poseidon_rows(config)))},
        configs={CONFIG: to_theirs(SCOT, config)},
        model={key: value for key, value in ours.items() if key not in mapped},
        binding=None if binding == raw_binding(config) else binding,
        arguments=f"time={config.lead_time:g}" if config.conditioned else None,
    )
    if sim.is_probabilistic:
        plan.ensemble = EnsemblePlan(list(_hooks(sim)), None if config.trainer else _fields(sim))
    if config.trainer:
        plan.differences.append(
            "this Poseidon comes from Walrus's trainer, which scales its fields and outputs, "
            "and ScOT leaves those steps to its caller"
        )
    elif not binding.by_position and not plan.ensemble:
        grid = f" averaged down to {by(binding.grid)}" if binding.grid else ""
        plan.differences.append(
            f"this Poseidon is adapted to a dataset, so it takes standardised fields{grid} and gives the standardised "
            f"{'change' if config.output == 'increment' else 'next state'}, and ScOT leaves those steps to its caller"
        )
    if config.residual and not config.conditioned:
        plan.model["residual"] = True
        plan.differences.append("this Poseidon adds its input to its output, which ScOT does only with conditioning")
    if config.noise_form == "paper":
        plan.lost_with_noise.append(
            "this Poseidon was tuned with noise_form=paper, "
            "whose layer norm before attention goes with the noise branch"
        )
    return plan


def _hooks(sim: Poseidon) -> Iterator[Hook]:
    config = sim.config
    form: Any = "input_normalised" if config.noise_form == "paper" else "input"
    for level, stages in enumerate(sim.network.levels):
        for half, theirs in (("encoder", level), ("decoder", config.levels - 1 - level)):
            for block in getattr(stages, half).noise.chosen:
                path, head = f"{half}.layers.{theirs}.blocks.{block}", head_name(f"levels.{level}.{half}.noise", block)
                yield Hook(f"{path}.attention", head, form, axis=2)
                yield Hook(f"{path}.layernorm_after", head, "gate", axis=2)


def _fields(sim: Poseidon) -> dict[str, Any] | None:
    config, binding = sim.config, sim.binding
    if config.absent or (binding.by_position and config.inputs != config.outputs):
        return None
    predicts = "scaled_change" if config.output == "increment" and not binding.by_position else "state"
    keywords = {"time": config.lead_time} if config.conditioned else {}
    return rollout_fields(binding, binding.grid or config.grid, predicts, keywords=keywords)
