"""An imported model as its module's state dict, with the hooks that give the module its noise."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxretro._util.settings import unparse
from jaxretro.backbones.imported import Imported
from jaxretro.converters.branch import EnsemblePlan, Hook, head_name, rollout_fields
from jaxretro.converters.exporting import ExportPlan, WeightFile
from jaxretro.converters.table import Row

WEIGHTS = "model.safetensors"


def plan_imported(sim: Imported, out: Path) -> ExportPlan:
    config = sim.config
    rows = [Row(key, sim.weight_name(index)) for index, weight in enumerate(config.weights) for key in weight.keys]
    hooks = [
        Hook(
            site.path, head_name(f"sites.{index}", 0), "output", site.axis, site.call, site.batch_axis, (site.outer, -1)
        )
        for index, site in enumerate(config.sites)
        if sim.network.sites[index].chosen
    ]
    fields = rollout_fields(sim.binding, config.grid, config.predicts, config.history, config.scalars)
    return ExportPlan(
        weights={WEIGHTS: WeightFile(rows)},
        configs={},
        model={key: unparse(config)[key] for key in ("history", "predicts", "scalars", "sites")},
        binding=sim.binding,
        ensemble=EnsemblePlan(hooks, fields, probe=_probe),
    )


def _probe(sim: Imported) -> dict[str, Any] | None:
    """Some of the network's result for two samples, which also tells whether each meets its own noise."""
    from jaxretro.converters import ensemble

    config, noise = sim.config, sim.noise_config
    shapes = [[2, config.inputs, *config.grid], *([[2, len(config.scalars)]] if config.scalars else [])]
    x, *scalars = (ensemble.probe(shape).numpy(force=True) for shape in shapes)
    draws = noise and ensemble.probe([2, noise.features]).numpy(force=True)
    with jax.default_matmul_precision("highest"):
        result = np.ravel(_forward(sim.with_precision("highest"), x, scalars[0] if scalars else None, draws))
    result = result[ensemble.sampled(result.size).numpy(force=True)]
    return {"shapes": shapes, "result": result.tolist()} if np.isfinite(result).all() else None


@jax.jit
def _forward(sim: Imported, x: jax.Array, scalars: jax.Array | None, noise: jax.Array | None) -> jax.Array:
    def sample(x: jax.Array, scalars: jax.Array | None, embedding: jax.Array | None) -> jax.Array:
        return sim.network(sim.config.parsed(), x[None], scalars, None if embedding is None else embedding[None])[0]

    return jnp.moveaxis(jax.vmap(sample)(jnp.moveaxis(x, 1, -1), scalars, sim.embed_noise(noise)), -1, 1)
