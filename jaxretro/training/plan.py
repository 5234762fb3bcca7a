"""All that can be settled and checked before anything compiles."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxretro._util.devices import on_cpu
from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import unparse
from jaxretro.core.family import is_built_in
from jaxretro.core.observation import Encoded, window_latents
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.tuning import Limits, Precision
from jaxretro.core.weights import Group, named_arrays, parameter_groups, require_plain
from jaxretro.training.batches import batches
from jaxretro.training.config import (
    DEFAULT_MEMBERS,
    ENSEMBLE_SETTINGS,
    TrainConfig,
    as_config,
    require_trainable_ensemble,
)
from jaxretro.training.latents import LatentCache
from jaxretro.training.mesh import make_mesh, own_samples
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.step import Trainer
from jaxretro.training.unrolling import require_known_weights
from jaxretro.training.windows import Batch, TrainingWindows, window_length

log = logging.getLogger(__name__)

_ADAPTATION_STREAM = 2**32 - 1  # steps fold their own numbers into the seed


class Stage(NamedTuple):
    """Steps, counted from 0, and the windows that they train on."""

    steps: range
    windows: TrainingWindows


@dataclass(frozen=True)
class TrainingPlan:
    """`sim` is adapted to the data, and `config` has its members, objective, weighting and augmentation filled in.

    `held_out` is of the last stage's kind throughout, so that a run's validation losses can be compared.
    """

    sim: Simulator
    config: TrainConfig
    groups: dict[str, Group]
    mesh: Mesh
    stages: list[Stage]
    held_out: TrainingWindows | None

    @property
    def windows(self) -> TrainingWindows:
        """Of the first stage. All have the same trajectories."""
        return self.stages[0].windows

    @property
    def loss(self) -> WindowLoss:
        config = self.config
        return WindowLoss(
            str(config.objective), config.members or 1, fairness=config.fairness, spectral=config.spectral
        )

    @property
    def expected_precision(self) -> Precision:
        """On a GPU, `auto` has yet to check it."""
        asked = self.config.precision
        return asked if asked != "auto" else self.sim.precision if on_cpu() else "mixed"

    def with_settings(self, **settings: Any) -> "TrainingPlan":
        """With other memory settings."""
        config = dataclasses.replace(self.config, **settings)
        return dataclasses.replace(self, config=config, mesh=make_mesh(config))

    def limited(self, sim: Simulator) -> Simulator:
        config, remat = self.config, self.config.remat or "products"
        return sim.with_limits(remat=remat, member_chunk=config.member_chunk, frame_chunk=config.frame_chunk)

    def trainer(self, sim: Simulator) -> Trainer:
        """For our simulator in some precision, or a later state of it."""
        return Trainer(self.limited(sim), self.loss, self.config, self.mesh, self.groups)

    @property
    def wants_cache(self) -> bool:
        """By default, if training would otherwise encode more frames than the cache holds."""
        config = self.config
        if self.sim.encoder is None or config.cache != "auto":
            return self.sim.encoder is not None and bool(config.cache)
        frames = sum(len(steps) * window_length(self.sim, windows.calls) for steps, windows in self.stages)
        return config.batch * frames > sum(map(len, self.windows.trajectories))

    def read_from(self, cache: LatentCache) -> None:
        cache.fill(self.windows.trajectories)
        for stage in self.stages:
            stage.windows.cache = cache

    def batch_shapes(self, may_cache: bool = True) -> list[Batch]:
        """Those of each kind of batch, over all processes."""

        def shapes(batch: Batch) -> Batch:
            if may_cache and self.wants_cache:
                latents = jax.eval_shape(window_latents, self.sim, batch.window)
                batch = dataclasses.replace(batch, window=Encoded(latents, *batch.window[1:3]))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.config.batch, *x.shape[1:]), x.dtype), batch)

        return [shapes(windows.stack([group.indices.start])) for _, windows in self.stages for group in windows.groups]

    def batches(self, steps: range) -> Iterator[Batch]:
        for stage in self.stages:
            if shared := range(max(steps.start, stage.steps.start), min(steps.stop, stage.steps.stop)):
                yield from self._own_batches(stage.windows, shared)

    def last_stage_batches(self) -> Iterable[Batch]:
        """One of each kind."""
        windows = self.stages[-1].windows
        return self._own_batches(windows, range(len(windows.groups)), in_turn=True)

    def validation_batches(self) -> Iterable[Batch]:
        if self.held_out is None:
            return ()
        count = min(self.config.validation_batches, -(-len(self.held_out) // self.config.batch))
        return self._own_batches(self.held_out, range(max(count, len(self.held_out.groups))), in_turn=True)

    def _own_batches(self, windows: TrainingWindows, steps: range, in_turn: bool = False) -> Iterable[Batch]:
        size = self.config.batch
        return batches(windows, size, self.config.seed, steps, own_samples(self.mesh, size), in_turn)


def make_plan(
    sim: Simulator,
    data: Sequence[Trajectory],
    config: TrainConfig | Mapping[str, Any],
    validation: Sequence[Trajectory] | None,
) -> TrainingPlan:
    config, data = _resolve(as_config(config), sim), list(data)
    require_plain(sim)
    if not data:
        raise InputError("there are no trajectories to train on")
    if sim.calibration:
        log.info("Training drops the calibration, which is for the weights as they are; calibrate the result again")
        sim = sim.with_calibration(None)
    mesh = make_mesh(config)
    adapted = sim.adapt(data, jax.random.fold_in(jax.random.key(config.seed), _ADAPTATION_STREAM))
    adapted = _with_interval(adapted, data, is_free=config.max_stride > 1 or sim.binding.interval == "any")
    windows = TrainingWindows(
        adapted,
        data,
        augment=config.augment or "none",
        copies=config.copies if adapted.encoder else None,
        max_stride=config.max_stride,
        balance=config.balance,
        by_size=config.weighting == "size",
    )
    if strides := {group.sim.time_stride for group in windows.groups} - {adapted.time_stride}:
        log.info("For steps of %.4g, data is taken at a time stride of %s", adapted.binding.step, listing(strides))
    held_out = None if validation is None else TrainingWindows(adapted, validation, by_size=windows.by_size)
    stages = [Stage(range(config.single_steps), windows)] if config.single_steps else []
    if config.unroll > 1:
        require_known_weights(adapted)
        stages.append(Stage(range(config.single_steps, config.steps), windows.unrolled(config.unroll)))
        held_out = held_out and held_out.unrolled(config.unroll)
    kinds = [group.spans.trajectories[0] for group in windows.groups]
    groups = groups_for_data(sim, adapted, *kinds)
    if config.noise_only:
        groups |= {name: "frozen" for name, group in (parameter_groups(adapted) | groups).items() if group != "new"}
    _require_precise_weights(adapted, groups)
    plan = TrainingPlan(adapted, config, groups, mesh, stages, held_out)
    if not is_built_in(adapted):  # what `purely` refuses is found before anything is written
        jax.eval_shape(plan.loss, adapted, plan.windows.stack([0]), jax.random.key(0)[None])
    for _ in plan.validation_batches():
        pass  # a bad frame is found now, and not after hundreds of steps
    return plan


def _with_interval(sim: Simulator, data: Sequence[Trajectory], is_free: bool) -> Simulator:
    """A model learns the step of its data, unless it has one. One that is bound to no fields is bound to no step."""
    if not sim.frames_per_call or not sim.binding.channels:
        return sim
    sim = sim.with_interval("any") if is_free else sim
    return sim.with_binding(sim.binding.timed_by(data))


def _require_precise_weights(sim: Simulator, groups: dict[str, Group]) -> None:
    arrays = named_arrays(sim)
    trained = (name for name, group in (parameter_groups(sim) | groups).items() if group != "frozen")
    if narrow := [name for name in trained if arrays[name].dtype.itemsize < 4]:
        raise InputError(
            f"small updates would be rounded away in the {arrays[narrow[0]].dtype} weights {listing(narrow, 3)}; "
            "keep weights in float32 with param_dtype=, and choose the arithmetic with dtype="
        )


def _resolve(config: TrainConfig, sim: Simulator) -> TrainConfig:
    has_branch = sim.noise_config is not None
    members = config.members or (DEFAULT_MEMBERS if has_branch else 1)
    objective = config.objective or ("crps" if has_branch else sim.deterministic_objective)
    if sim.is_probabilistic and not has_branch and (members, objective) != (1, sim.deterministic_objective):
        raise InputError("a diffusion model trains one member on its own loss; leave members and objective out")
    if members > 1 and not sim.is_probabilistic:
        raise InputError(f"a deterministic simulator has one member, not {members}; retrofit it to train an ensemble")
    if has_branch:
        require_trainable_ensemble(config)
    if not has_branch and (asked := [key for key, off in ENSEMBLE_SETTINGS.items() if getattr(config, key) != off]):
        kind = "diffusion" if sim.is_probabilistic else "deterministic"
        raise InputError(f"only a model with a noise branch takes {listing(asked)}, and this is a {kind} model")
    if config.unroll > 1 and (not sim.frames_per_call or (sim.is_probabilistic and not has_branch)):
        kind = (
            "a diffusion model trains on single denoising steps"
            if sim.frames_per_call
            else "this model makes no forecasts"
        )
        raise InputError(f"{kind}, so it cannot be unrolled; leave unroll out")
    own = {key: value for key, value in unparse(sim.limits).items() if value != getattr(Limits(), key)}
    config = dataclasses.replace(config, **{key: own[key] for key in own if getattr(config, key) is None})
    config = dataclasses.replace(config, augment=config.augment or "symmetries", weighting=config.weighting or "size")
    return dataclasses.replace(config, members=members, objective=objective)  # type: ignore[arg-type]
