"""How training is going, on held-out data: the loss, and now and then the scores of a few rollouts."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.devices import default_device
from jaxretro._util.errors import naming_remedies
from jaxretro._util.memory import bytes_per_device
from jaxretro.core.binding import Binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import with_arrays
from jaxretro.forecast.ensembles import rollout
from jaxretro.scores.metrics import crps, spread_skill_ratio, vrmse
from jaxretro.training.mesh import to_host
from jaxretro.training.plan import TrainingPlan
from jaxretro.training.step import Trainer, TrainState

log = logging.getLogger(__name__)


def validate(plan: TrainingPlan, trainer: Trainer, state: TrainState, step: int) -> dict[str, float]:
    """What is due at this step, on the same data and with the same draws every time."""
    config, results = plan.config, dict[str, float]()
    if plan.held_out is None:
        return results
    if step == config.steps or step % config.validate_every == 0:
        loss, chosen = dataclasses.replace(plan.loss, training=False), enumerate(plan.validation_batches())
        results["validation_loss"] = float(np.mean([trainer.mean_loss(loss, state, x, index) for index, x in chosen]))
    # In a run too short for any before, rollouts at its end could take longer than all its steps.
    due = step % config.rollout_every == 0 or config.rollout_every < step == config.steps
    if due and config.rollout_trajectories and plan.sim.frames_per_call:
        sim = with_arrays(trainer.skeleton, jax.tree.map(to_host, trainer.frozen | state.weights))
        try:
            with naming_remedies("lower rollout_members or rollout_steps, or set member_chunk=1"):
                # Every process runs them all on its first device, and so none waits for another.
                results |= _rollout_scores(plan, jax.device_put(sim, default_device()), _spare_gb(plan, trainer, state))
        except MemoryError as error:
            log.warning("Step %d: no validation rollouts, since %s", step, error)
    if results:
        log.info("Step %d: %s", step, ", ".join(f"{name.replace('_', ' ')} {x:.5g}" for name, x in results.items()))
    return results


def _spare_gb(plan: TrainingPlan, trainer: Trainer, state: TrainState) -> float | None:
    """What the run's own limit leaves beside its state."""
    limit = plan.config.memory_gb
    return limit and max(limit - bytes_per_device((state, trainer.frozen)) / 1e9, 1e-9)


def _rollout_scores(plan: TrainingPlan, sim: Simulator, memory_gb: float | None) -> dict[str, float]:
    assert plan.held_out is not None
    config, groups, scores = plan.config, plan.held_out.groups, []
    data = [
        each
        for group in groups
        for each in _evenly(group.spans.trajectories, -(-config.rollout_trajectories // len(groups)))
    ]
    members = config.rollout_members if sim.is_probabilistic else 1
    for index, trajectory in enumerate(data):
        bound, key = sim.bind(trajectory), jax.random.fold_in(jax.random.key(config.seed), index)
        frames = max(trajectory.stretches, key=len)
        trajectory, start = trajectory[frames.start : frames.stop], bound.binding.span(bound.history_length)
        steps = min(config.rollout_steps, (len(trajectory) - start) // bound.time_stride)
        forecast = rollout(bound, trajectory[:start], steps, members=members, key=key, memory_gb=memory_gb)
        truth, solid = bound.targets(trajectory, start, steps), bound.binding.regrid(trajectory).solid
        if solid is not None:
            forecast, truth = forecast[:, :, ~solid], truth[:, ~solid]
        scores.append(_means(forecast, truth, bound.binding))
    names = ("rollout_crps", "rollout_vrmse", "rollout_ssr")[: 2 + (members > 1)]
    return dict(zip(names, np.mean(scores, axis=0).tolist(), strict=False))


def _evenly(data: Sequence[Trajectory], count: int) -> list[Trajectory]:
    return [data[index] for index in np.linspace(0, len(data) - 1, min(count, len(data))).round().astype(int)]


@partial(jax.jit, static_argnames="binding")
def _means(
    forecast: Float[Array, "member time ..."], truth: Float[Array, "time ..."], binding: Binding
) -> Float[Array, " metric"]:
    """Each field in units of its own scale, or the one with the largest numbers would decide the mean."""
    scales = [channel.std if channel.transform == "identity" else 1 for channel in binding.channels]
    forecast, truth = (x / jnp.array(scales, jnp.float32, ndmin=x.ndim) for x in (forecast, truth))
    scores = jnp.stack([metric(forecast, truth, channels=True) for metric in (crps, vrmse, spread_skill_ratio)])
    # A constant field has no VRMSE, but a forecast that is not finite must not be averaged away.
    return jnp.where(jnp.isfinite(forecast).all(), jnp.nanmean(scores, axis=(1, 2)), jnp.nan)
