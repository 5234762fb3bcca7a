"""The training step: one compiled program over a mesh of devices that share the batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, Key, PyTree

from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig
from jaxretro.training.optimizer import make_optimizer, rate_factor
from jaxretro.weights import Arrays, Group, named_arrays, parameter_groups, shapes_of, with_arrays

SAMPLES = "samples"

#: The loss of each sample in a batch, given one key for each.
Loss = Callable[[Simulator, PyTree, Key[Array, " batch"]], Float[Array, " batch"]]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    parameters: Arrays
    optimizer: optax.OptState


class Metrics(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    rate_factor: Float[Array, ""]


def make_mesh(config: TrainConfig) -> Mesh:
    """As many of this host's devices as can share a micro-batch equally."""
    devices, samples = jax.local_devices(), config.batch // config.accumulation
    count = max(count for count in range(1, len(devices) + 1) if samples % count == 0)
    return Mesh(np.array(devices[:count]), (SAMPLES,))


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
        self.replicated = NamedSharding(mesh, P())
        # Frozen weights stay out of the state, so they cost no gradient, no optimiser state and no copy per step.
        frozen = {name: array for name, array in named_arrays(sim).items() if name not in self.groups}
        self.frozen, self.key = jax.device_put((frozen, jax.random.key(config.seed)), self.replicated)
        self.compiled_step = jax.jit(self._step, donate_argnums=0, out_shardings=self.replicated)
        self._compiled_loss = jax.jit(self._mean_loss, static_argnums=0)

    def initial_state(self, sim: Simulator) -> TrainState:
        """A state with its own copy of the weights: steps reuse its memory, and `sim` must stay valid."""
        arrays = named_arrays(sim)
        parameters = jax.device_put({name: arrays[name] for name in self.groups}, self.replicated)

        @partial(jax.jit, out_shardings=self.replicated)
        def initial(parameters: Arrays) -> TrainState:
            return TrainState(jnp.int32(0), jax.tree.map(jnp.copy, parameters), self.optimizer.init(parameters))

        return initial(parameters)

    def simulator(self, state: TrainState) -> Simulator:
        return with_arrays(self.skeleton, self.frozen | state.parameters)

    def shard(self, batch: PyTree) -> PyTree:
        return jax.device_put(batch, NamedSharding(self.mesh, P(SAMPLES)))

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """One update, which consumes `state`. It returns at once; the device works on."""
        return self.compiled_step(state, self.frozen, self.key, self.shard(batch))

    def mean_loss(self, loss: Loss, state: TrainState, batch: PyTree, index: int) -> Float[Array, ""]:
        """Another loss, without a gradient, with the draws of step `index`."""
        key = jax.random.fold_in(self.key, index)
        return self._compiled_loss(loss, self.frozen | state.parameters, key, self.shard(batch))

    def loss_and_gradients(
        self, parameters: Arrays, frozen: Arrays, key: Key[Array, ""], batch: PyTree
    ) -> tuple[Float[Array, ""], Arrays]:
        def measure(weights: tuple[Arrays, Arrays], batch: PyTree, keys: Array) -> tuple[Array, Arrays]:
            def mean(parameters: Arrays) -> Array:
                return self.loss(with_arrays(self.skeleton, weights[1] | parameters), batch, keys).mean()

            return jax.value_and_grad(mean)(weights[0])

        return self._average(measure, (parameters, frozen), key, batch)

    def _step(self, state: TrainState, frozen: Arrays, key: Array, batch: PyTree) -> tuple[TrainState, Metrics]:
        loss, gradients = self.loss_and_gradients(state.parameters, frozen, jax.random.fold_in(key, state.step), batch)
        norm, factor = optax.tree.norm(gradients), rate_factor(self.config, state.step)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.parameters)
        parameters = optax.apply_updates(state.parameters, optax.tree.scale(factor, updates))
        # One non-finite gradient would ruin the moments for good, so such a step changes nothing.
        parameters, optimizer = optax.tree.where(jnp.isfinite(norm), (parameters, optimizer), state[1:])
        return TrainState(state.step + 1, parameters, optimizer), Metrics(loss, norm, factor)

    def _mean_loss(self, loss: Loss, arrays: Arrays, key: Array, batch: PyTree) -> Array:
        def measure(arrays: Arrays, batch: PyTree, keys: Array) -> Array:
            return loss(with_arrays(self.skeleton, arrays), batch, keys).mean()

        return self._average(measure, arrays, key, batch)

    def _average(self, measure: Callable[..., PyTree], weights: PyTree, key: Array, batch: PyTree) -> PyTree:
        """The mean of `measure(weights, micro_batch, keys)` over the micro-batches of all devices."""
        parts = self.config.accumulation
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self.config.batch))

        @partial(jax.shard_map, mesh=self.mesh, in_specs=(P(), P(SAMPLES)), out_specs=P(SAMPLES))
        def on_each_device(weights: PyTree, samples: PyTree) -> PyTree:
            # Gradients of replicated weights would be summed over devices in every block of every micro-batch.
            # Marked as varying they stay local, and cross the mesh once, in the mean below.
            weights = lax.pcast(weights, SAMPLES, to="varying")

            def local(samples: PyTree) -> PyTree:
                return jax.tree.map(lambda result: result[None], measure(weights, *samples))

            def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
                return optax.tree.add_scale(total, 1 / parts, local(part)), None

            if parts == 1:
                return local(samples)
            zeros = jax.tree.map(lambda result: jnp.zeros(result.shape, result.dtype), jax.eval_shape(local, samples))
            micro_batches = jax.tree.map(lambda array: array.reshape(parts, -1, *array.shape[1:]), samples)
            return lax.scan(add, lax.pcast(zeros, SAMPLES, to="varying"), micro_batches)[0]

        return jax.tree.map(lambda results: results.mean(axis=0), on_each_device(weights, (batch, keys)))
