"""The training step: one compiled program over a mesh of devices that share the samples and the members."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, Key, PyTree

from jaxretro._util.compilation import OPTIONS
from jaxretro._util.devices import on_cpu
from jaxretro._util.memory import bytes_per_device
from jaxretro.core.simulator import Simulator
from jaxretro.core.weights import Arrays, Group, named_arrays, parameter_groups, shapes_of, with_arrays
from jaxretro.training.config import TrainConfig
from jaxretro.training.fsdp import from_shards, weight_sharding
from jaxretro.training.mesh import SAMPLES, own_copy, to_mesh
from jaxretro.training.optimizer import make_optimizer, moved_average, named_moments, rate_factor, with_moments

#: The loss of each sample in a batch, given one key for each.
Loss = Callable[[Simulator, PyTree, Key[Array, " batch"]], Float[Array, " batch"]]

_UNAVERAGED = "unaveraged."
_LOSS = jax.ShapeDtypeStruct((), jnp.float32)


class TrainState(NamedTuple):
    step: Int[Array, ""]
    parameters: Arrays
    optimizer: optax.OptState
    #: The moving average of the parameters, if the run keeps one.
    average: Arrays | None = None

    @property
    def weights(self) -> Arrays:
        """What the run gives, to forecast with."""
        return self.parameters if self.average is None else self.average

    @property
    def moments(self) -> Arrays:
        """What it takes besides `weights` to resume."""
        unaveraged = {} if self.average is None else self.parameters
        return named_moments(self.optimizer) | {_UNAVERAGED + name: array for name, array in unaveraged.items()}


class Metrics(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    rate_factor: Float[Array, ""]


class Trainer:
    """Compiles the step for one simulator. Results depend on the seed, not on the mesh or the accumulation."""

    def __init__(
        self, sim: Simulator, loss: Loss, config: TrainConfig, mesh: Mesh, groups: Mapping[str, Group] | None = None
    ) -> None:
        """`groups` replaces the simulator's own group for some parameters."""
        self.loss, self.config, self.mesh = loss, config, mesh
        groups = parameter_groups(sim) | dict(groups or {})
        self.groups = {name: group for name, group in groups.items() if group != "frozen"}
        self.optimizer = make_optimizer(config, self.groups)
        self.skeleton = shapes_of(sim)
        self.key = jax.random.key(config.seed)
        # Frozen weights stay out of the state, so they cost no gradient, no optimiser state and no copy per step.
        self._frozen = {name: array for name, array in named_arrays(sim).items() if name not in self.groups}
        trained = {name: like for name, like in named_arrays(self.skeleton).items() if name in self.groups}
        self.state_shapes = self._placed(jax.eval_shape(self._fresh_state, trained))
        self._shardings = jax.tree.map(lambda like: like.sharding, self.state_shapes)
        replicated = NamedSharding(mesh, P())
        self.compiled_step = jax.jit(
            self._step, compiler_options=OPTIONS, donate_argnums=0, out_shardings=(self._shardings, replicated)
        )
        self._compiled_loss = jax.jit(
            self._mean_loss, compiler_options=OPTIONS, static_argnums=0, out_shardings=replicated
        )
        self._largest = jax.jit(jnp.max, out_shardings=replicated)

    @cached_property
    def frozen(self) -> Arrays:
        return jax.tree.map(lambda array, like: to_mesh(array, like.sharding), self._frozen, self._placed(self._frozen))

    def initial_state(self, sim: Simulator, step: int = 0, moments: Arrays | None = None) -> TrainState:
        """A state with its own memory, which steps reuse. A run that resumes gives its step and `moments`."""
        arrays = named_arrays(sim)

        def copies(arrays: Arrays, prefix: str = "") -> Arrays:
            return {name: own_copy(arrays[prefix + name], self._shardings.parameters[name]) for name in self.groups}

        average = copies(arrays) if self.config.ema else None
        parameters = copies(moments, _UNAVERAGED) if self.config.ema and moments else copies(arrays)
        if moments is None:
            # Zeros from the host: a program for them would take longer to compile than they to send.
            moments = {
                name: np.zeros(x.shape, x.dtype) for name, x in named_moments(self.state_shapes.optimizer).items()
            }
        optimizer = jax.tree.map(to_mesh, with_moments(self.state_shapes.optimizer, moments), self._shardings.optimizer)
        return TrainState(to_mesh(np.int32(step), self._shardings.step), parameters, optimizer, average)

    def shard(self, batch: PyTree) -> PyTree:
        """`batch` holds this process's own samples."""

        def place(array: np.ndarray) -> Array:
            shape = (self.config.batch, *array.shape[1:])
            return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(SAMPLES)), array, shape)

        return jax.tree.map(place, batch)

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """One update, which consumes `state`. It returns at once; the device works on."""
        return self.compiled_step(state, self.frozen, self.key, self.shard(batch))

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """The step for the shapes of a whole batch, with no memory taken for weights."""
        return self.compiled_step.trace(*self._arguments(batch))

    def held_bytes(self, batch: PyTree) -> int:
        """What a step's arguments take on each device."""
        return bytes_per_device(self._arguments(batch))

    def largest(self, number: int) -> Array | int:
        """Over all processes, each of which must ask. It returns at once."""
        if jax.process_count() == 1:
            return number
        return self._largest(
            to_mesh(np.full(self.mesh.size, number), NamedSharding(self.mesh, P(self.mesh.axis_names)))
        )

    def mean_loss(self, loss: Loss, state: TrainState, batch: PyTree, index: int) -> Float[Array, ""]:
        """Another loss, without a gradient, with the draws of step `index`."""
        key = jax.random.fold_in(self.key, index)
        return self._compiled_loss(loss, self.frozen | state.weights, key, self.shard(batch))

    def loss_and_gradients(
        self, parameters: Arrays, frozen: Arrays, key: Key[Array, ""], batch: PyTree
    ) -> tuple[Float[Array, ""], Arrays]:
        def measure(weights: tuple[Arrays, Arrays], batch: PyTree, keys: Array) -> tuple[Array, Arrays]:
            def mean(parameters: Arrays) -> Array:
                return self.loss(self._on_a_device(weights[1] | parameters), batch, keys).mean(dtype=_LOSS.dtype)

            return jax.value_and_grad(mean)(weights[0])

        loss, gradients = self._average(
            measure, (parameters, frozen), key, batch, (_LOSS, self.state_shapes.parameters)
        )
        return loss, jax.tree.map(jnp.conj, gradients)  # for a complex weight, JAX's is the conjugate of the ascent

    def _arguments(self, batch: PyTree) -> tuple[TrainState, Arrays, Array, PyTree]:
        sharding = NamedSharding(self.mesh, P(SAMPLES))
        shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding), batch)
        return self.state_shapes, self._placed(self._frozen), self.key, shapes

    def _on_a_device(self, arrays: Arrays) -> Simulator:
        """The simulator, from the arrays that one device holds."""
        return from_shards(self.skeleton, arrays, self.mesh) if self.config.fsdp else with_arrays(self.skeleton, arrays)

    def _placed(self, arrays: PyTree) -> PyTree:
        def place(like: Array) -> jax.ShapeDtypeStruct:
            sharding = weight_sharding(like.shape, self.mesh, self.config.fsdp)
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

        return jax.tree.map(place, arrays)

    def _fresh_state(self, parameters: Arrays) -> TrainState:
        return TrainState(
            jnp.int32(0), parameters, self.optimizer.init(parameters), parameters if self.config.ema else None
        )

    def _step(self, state: TrainState, frozen: Arrays, key: Array, batch: PyTree) -> tuple[TrainState, Metrics]:
        loss, gradients = self.loss_and_gradients(state.parameters, frozen, jax.random.fold_in(key, state.step), batch)
        norm, factor = optax.tree.norm(gradients), rate_factor(self.config, state.step)

        def update() -> tuple[Arrays, optax.OptState, Arrays | None]:
            # One factor for all, which fuses into the update; Optax's clipping divides, and XLA then stores a copy.
            clipped = optax.tree.scale(self.config.clip / jnp.maximum(norm, self.config.clip), gradients)
            updates, optimizer = self.optimizer.update(clipped, state.optimizer, state.parameters)
            parameters = optax.apply_updates(state.parameters, optax.tree.scale(factor, updates))
            average = state.average and moved_average(state.average, parameters, self.config.ema, state.step)
            return parameters, optimizer, average

        # One non-finite gradient would ruin the moments for good, so such a step changes nothing.
        # A selection makes a CPU copy both moments, and a branch makes a GPU wait for its host.
        finite, kept = jnp.isfinite(norm), state[1:]
        updated = lax.cond(finite, update, lambda: kept) if on_cpu() else optax.tree.where(finite, update(), kept)
        return TrainState(state.step + 1, *updated), Metrics(loss, norm, factor)

    def _mean_loss(self, loss: Loss, arrays: Arrays, key: Array, batch: PyTree) -> Array:
        def measure(arrays: Arrays, batch: PyTree, keys: Array) -> Array:
            return loss(self._on_a_device(arrays), batch, keys).mean(dtype=_LOSS.dtype)

        return self._average(measure, arrays, key, batch, _LOSS)

    def _average(
        self, measure: Callable[..., PyTree], weights: PyTree, key: Array, batch: PyTree, like: PyTree
    ) -> PyTree:
        """The mean of `measure(weights, micro_batch, keys)`, which is shaped `like`, over all devices' micro-batches.

        Devices that share a sample each score all of its members. Each one's gradient then holds its own members' part
        once for every such device, so the mean is right for those too.
        """
        parts, like = self.config.accumulation or 1, self._placed(like)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self.config.batch))
        in_specs, out_specs = jax.tree.map(lambda x: x.sharding.spec, (self._placed(weights), like))

        def over_devices(result: Array, like: jax.ShapeDtypeStruct) -> Array:
            # The gradient of a shard was summed on its way back through the gathering.
            return lax.pmean(result, self.mesh.axis_names) if result.shape == like.shape else result / self.mesh.size

        # Unchecked, gradients stay local until that mean, and a network's loops may start from constants.
        @partial(jax.shard_map, mesh=self.mesh, in_specs=(in_specs, P(SAMPLES)), out_specs=out_specs, check_vma=False)
        def on_each_device(weights: PyTree, samples: PyTree) -> PyTree:
            def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
                return optax.tree.add_scale(total, 1 / parts, measure(weights, *part)), None

            if parts == 1:
                return jax.tree.map(over_devices, measure(weights, *samples), like)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.sharding.shard_shape(x.shape), x.dtype), like)
            micro_batches = jax.tree.map(lambda array: array.reshape(parts, -1, *array.shape[1:]), samples)
            return jax.tree.map(over_devices, lax.scan(add, zeros, micro_batches)[0], like)

        return on_each_device(weights, (batch, keys))
