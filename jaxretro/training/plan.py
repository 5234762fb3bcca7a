"""All that can be settled and checked before anything compiles."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxretro.data.batches import batches
from jaxretro.data.windows import Batch, Windows
from jaxretro.errors import InputError
from jaxretro.simulator import Encoded, Simulator
from jaxretro.training.config import DEFAULT_MEMBERS, TrainConfig, as_config
from jaxretro.training.mesh import make_mesh, own_samples
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.step import Trainer
from jaxretro.trajectory import Trajectory
from jaxretro.weights import Group, require_plain

_ADAPTATION_STREAM = 2**32 - 1  # steps fold their own numbers into the seed


@dataclass(frozen=True)
class Plan:
    """`sim` is adapted to the data, and `config` has its members, objective and augmentation filled in."""

    sim: Simulator
    config: TrainConfig
    groups: dict[str, Group]
    mesh: Mesh
    windows: Windows
    held_out: Windows | None

    @property
    def loss(self) -> WindowLoss:
        return WindowLoss(str(self.config.objective), self.config.members or 1)

    def limited(self, sim: Simulator) -> Simulator:
        config = self.config
        return sim.with_limits(remat=config.remat, member_chunk=config.member_chunk, frame_chunk=config.frame_chunk)

    def trainer(self, sim: Simulator) -> Trainer:
        """For our simulator in some precision, or a later state of it."""
        return Trainer(self.limited(sim), self.loss, self.config, self.mesh, self.groups)

    @property
    def wants_cache(self) -> bool:
        """By default, if training would otherwise encode more frames than the cache holds."""
        config = self.config
        if self.sim.encoder is None or config.cache != "auto":
            return self.sim.encoder is not None and bool(config.cache)
        return config.steps * config.batch * self.sim.window_length > sum(map(len, self.windows.trajectories))

    def batch_shapes(self) -> Iterator[Batch]:
        """Those of each kind of batch, over all processes."""
        for group in self.windows.groups:
            window: Any = self.windows.stack([group.indices.start])
            if self.wants_cache:
                window = Encoded(
                    jax.eval_shape(jax.vmap(type(self.sim).to_latent, (None, 0)), self.sim, window.fields),
                    window.conditions,
                )
            yield jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.config.batch, *x.shape[1:]), x.dtype), window)

    def batches(self, steps: range) -> Iterable[Batch]:
        return self._own_batches(self.windows, steps)

    def validation_batches(self) -> Iterable[Batch]:
        if self.held_out is None:
            return ()
        count = min(self.config.validation_batches, -(-len(self.held_out) // self.config.batch))
        return self._own_batches(self.held_out, range(max(count, len(self.held_out.groups))), in_turn=True)

    def _own_batches(self, windows: Windows, steps: range, in_turn: bool = False) -> Iterable[Batch]:
        size = self.config.batch
        return batches(windows, size, self.config.seed, steps, own_samples(self.mesh, size), in_turn)


def make_plan(
    sim: Simulator,
    data: Sequence[Trajectory],
    config: TrainConfig | Mapping[str, Any],
    validation: Sequence[Trajectory] | None,
) -> Plan:
    config, data = _resolve(as_config(config), sim), list(data)
    require_plain(sim)
    if not data:
        raise InputError("there are no trajectories to train on")
    mesh = make_mesh(config)
    adapted = sim.adapt(data, jax.random.fold_in(jax.random.key(config.seed), _ADAPTATION_STREAM))
    windows = Windows(
        adapted,
        data,
        augment=config.augment or "none",
        copies=config.copies if adapted.encoder else None,
        max_stride=config.max_stride,
        balance=config.balance,
    )
    held_out = None if validation is None else Windows(adapted, validation)
    kinds = [group.spans.trajectories[0] for group in windows.groups]
    plan = Plan(adapted, config, groups_for_data(sim, adapted, *kinds), mesh, windows, held_out)
    for _ in plan.validation_batches():
        pass  # a bad frame is found now, and not after hundreds of steps
    return plan


def _resolve(config: TrainConfig, sim: Simulator) -> TrainConfig:
    has_branch = sim.noise_config is not None
    members = config.members or (DEFAULT_MEMBERS if has_branch else 1)
    objective = config.objective or ("crps" if has_branch else sim.deterministic_objective)
    if sim.is_probabilistic and not has_branch and (members, objective) != (1, sim.deterministic_objective):
        raise InputError("a diffusion model trains one member on its own loss; leave members and objective out")
    if members > 1 and not sim.is_probabilistic:
        raise InputError(f"a deterministic simulator has one member, not {members}; retrofit it to train an ensemble")
    if members == 1 and sim.is_probabilistic and objective == "crps":
        raise InputError("members must be at least 2: with one, the CRPS is the absolute error and teaches no spread")
    return dataclasses.replace(config, members=members, objective=objective, augment=config.augment or "symmetries")  # type: ignore[arg-type]
