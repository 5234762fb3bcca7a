"""The interface that rollout, training, evaluation and checkpoints are written against."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Key, PyTree

from jaxretro._util.errors import InputError
from jaxretro._util.settings import parse
from jaxretro.core.binding import Binding
from jaxretro.core.limits import Limits
from jaxretro.core.members import for_each_member, member_keys
from jaxretro.core.purity import purely
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import copied
from jaxretro.layers.modulation import NoiseConfig, NoiseEmbedding
from jaxretro.layers.precision import Precise, Precision, set_precision


class Observation(NamedTuple):
    """What a simulator takes from a trajectory: `(time, *space, channel)` and more. Training adds a batch axis."""

    fields: Float[Array, "... channel"]
    conditions: PyTree
    #: In training, which space axes are known to be periodic.
    periodic: Bool[Array, "batch axis"] | None = None


class Encoded(Observation):
    """Frames that have been through `to_latent` already. A simulator with an `encoder` gets them in training."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tie:
    """What `bind` chooses for a dataset."""

    binding: Binding
    history_length: int


class Prediction(NamedTuple):
    """What an objective compares, in the units that the simulator is trained in. `factor` multiplies the loss."""

    forecast: Float[Array, "member batch time *space channel"]
    target: Float[Array, "batch time *space channel"]
    weights: Float[Array, "#batch #time ... #channel"]
    factor: float = 1.0


class Simulator(Precise):
    """A network bound to a dataset. A deterministic model is the case with one member and no noise branch.

    A forecast is `encode`, then `advance` in a loop, then `decode`. Training calls `predict`.

    Args:
        binding: the fields, their scales and the time stride.
        history_length: frames that a forecast starts from.
        frames_per_call: new frames that one `advance` gives.
        window_length: frames in one training sample.
    """

    #: The name under which checkpoints find a built-in backbone, with its `config` attribute.
    family: ClassVar[str | None] = None
    #: False for a part of a simulator that is trained on its own.
    forecasts: ClassVar[bool] = True
    #: Whether `float32` lets a GPU round the operands of products to TF32, as the family's PyTorch code does.
    allows_tf32: ClassVar[bool] = True

    def __init__(self, binding: Binding, *, history_length: int, frames_per_call: int, window_length: int) -> None:
        self.binding = binding
        self.history_length = history_length
        self.frames_per_call = frames_per_call
        self.window_length = window_length
        self.precision = "float32"
        self.limits = Limits()
        #: `<id>@<commit>` of the download that the weights descend from.
        self.hub_commit: str | None = None
        self.noise_embedding: NoiseEmbedding | None = nnx.data(None)

    @abstractmethod
    def encode(self, history: Observation) -> tuple[PyTree, PyTree]:
        """Returns the context, which all calls and members share, and the state that each member starts from."""

    @abstractmethod
    def advance(
        self, context: PyTree, state: PyTree, noise: PyTree
    ) -> tuple[PyTree, Float[Array, "member frame *latent"]]:
        """One network call. `state` has a leading member axis. Returns the next state and the new frames."""

    def predict(self, window: Observation, noise: PyTree, keys: Key[Array, " batch"], training: bool) -> Prediction:
        """Forecasts within a batch of windows. `noise` is `draw_noise` per sample; `keys` serve other draws.

        By default, one `advance` from each window's history, with the rest of the window as its target.
        """
        members = 1 if noise is None else jax.tree.leaves(noise)[0].shape[1]
        return predict_with(self, lambda *arguments: purely(self, "advance")(*arguments)[1], window, noise, members)

    def decode(self, context: PyTree, frames: Float[Array, "frame *latent"]) -> Float[Array, "frame *space channel"]:
        """Turns frames from `advance` into physical fields, each on its own."""
        return self.binding.denormalise(frames)

    def bind(self, trajectory: Trajectory) -> "Simulator":
        """The simulator that forecasts data like this: itself, unless the frames are closer than it was trained on.

        A foundation model also takes its channels here.
        """
        binding = self.binding.paced(trajectory)
        return self if binding is self.binding else self.tied(Tie(binding, self.history_length))

    @property
    def tie(self) -> Tie:
        return Tie(self.binding, self.history_length)

    def tied(self, tie: Tie) -> Self:
        """A copy as `bind` left it for some dataset, on these weights."""
        sim = copied(self)
        sim.window_length += tie.history_length - self.history_length
        sim.binding, sim.history_length = tie.binding, tie.history_length
        return sim

    @property
    def encoder(self) -> tuple[tuple[str, ...], object] | None:
        """If `to_latent` is a frozen network, worth a cache: the prefixes of its weights, and its settings."""
        return None

    def to_latent(self, fields: Float[Array, "frame ... channel"]) -> Float[Array, "frame ... latent"]:
        """What `decode` undoes."""
        return self.binding.normalise(fields)

    def window_latents(self, window: Observation) -> Float[Array, "batch time ... latent"]:
        if isinstance(window, Encoded):
            return jnp.asarray(window.fields)
        latents = self.to_latent(jnp.reshape(window.fields, (-1, *window.fields.shape[2:])))
        return latents.reshape(*window.fields.shape[:2], *latents.shape[1:])

    def loss_units(self, context: PyTree, state: PyTree) -> tuple[Float[ArrayLike, "..."], float]:
        """What multiplies the frames, and then their loss, in the default `predict` and in unrolled steps.

        A simulator with its own `predict` gives that one's units. The arguments are those from `encode`, and the first
        result broadcasts against `(frame, *latent)`.
        """
        return 1.0, 1.0

    def loss_weights(self, context: PyTree, target: Float[Array, "frame *latent"]) -> Float[ArrayLike, "..."]:
        """The weights or mask of one window's true frames, in the default `predict` and in unrolled steps.

        They broadcast against `target`, which has more frames in an unrolled step.
        """
        return 1.0

    def adapt(self, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Simulator":
        """The simulator that training on `data` starts from. Unlike `bind`, it may add weights, drawn from `key`."""
        return self

    def accept(self, config: Any) -> Any:
        """The settings that a built-in simulator goes on with when a user asks for these. It may refuse them."""
        return config

    def idle(self, trajectory: Trajectory) -> tuple[str, ...]:
        """The prefixes of the weights that data like this never uses. Training leaves those alone."""
        return ()

    def conditions(self, trajectory: Trajectory) -> PyTree:
        """What the network takes besides the frames. Raises `InputError` for a trajectory that does not suit it.

        Only trajectories whose conditions have one tree structure share a batch.
        """
        return None

    def draw_noise(self, key: Key[Array, ""], members: int) -> PyTree:
        """The draws of one network call. Member k's must not depend on `members`."""
        if self.noise_embedding is None:
            return None
        shape = self.noise_shape(self.noise_embedding.config.features)
        return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(member_keys(key, members))

    def noise_shape(self, features: int) -> tuple[int, ...]:
        """Of one member's noise in one call."""
        return (features,)

    def replace_draws(self, drawn: PyTree, given: PyTree) -> PyTree:
        """One call's draws, with a user's own in their place. Raises `InputError` if they do not fit."""
        if drawn is None:
            raise InputError("this simulator takes no noise")
        wanted, found = jax.tree.map(np.shape, drawn), jax.tree.map(np.shape, given)
        if wanted != found:
            raise InputError(f"noise must have shape {wanted} (member, ...) in each network call; got {found}")
        return given

    def members_in(self, noise: PyTree) -> int:
        """How many members a user's noise for a whole rollout holds."""
        shape = np.shape(jax.tree.leaves(noise)[0])
        return shape[1] if len(shape) > 2 else 1

    def embed_noise(self, noise: Float[Array, "batch noise"] | None) -> Float[Array, "batch embedding"] | None:
        """What each `Modulation` takes; None for a deterministic model."""
        return None if self.noise_embedding is None or noise is None else self.noise_embedding(noise)

    def noise_widths(self, features: int) -> tuple[int, int]:
        """The hidden and output widths of the noise embedding (the paper's equation 2)."""
        return 4 * features, features

    @property
    def deterministic_objective(self) -> str:
        return "mae"

    @property
    def is_probabilistic(self) -> bool:
        return self.noise_embedding is not None

    @property
    def noise_config(self) -> NoiseConfig | None:
        return None if self.noise_embedding is None else self.noise_embedding.config

    @property
    def names(self) -> tuple[str, ...]:
        """The channels of a forecast."""
        return self.binding.names

    @property
    def time_stride(self) -> int:
        return self.binding.time_stride

    def span(self, frames: int) -> int:
        """How many frames of data it takes to hold `frames` at our time stride."""
        return (frames - 1) * self.time_stride + 1

    def check(self, trajectory: Trajectory, frames: int) -> PyTree:
        """Refuses a trajectory that does not suit us or is too short to give `frames`; else gives its conditions."""
        self.binding.locate(trajectory)
        if (stride := self.binding.paced(trajectory).time_stride) != self.time_stride:
            raise InputError(
                f"{trajectory.source} has frames {trajectory.interval:.4g} apart, and so needs a time stride of "
                f"{stride}, but the simulator is bound to data that needs {self.time_stride}; take each on its own"
            )
        conditions = self.conditions(self.binding.regrid(trajectory))
        if len(trajectory) < self.span(frames):
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but {self.span(frames)} are needed "
                f"({frames} at a time stride of {self.time_stride})"
            )
        return conditions

    def observe(self, trajectory: Trajectory, frames: int) -> Observation:
        """Reads the last `frames` frames at our time stride."""
        conditions = self.check(trajectory, frames)
        if gaps := trajectory.gaps(range(len(trajectory))[-self.span(frames) :]):
            raise InputError(f"{trajectory.source} has a gap in the history: {gaps[-1]}; start at another frame")
        fields: Any = self.binding.select(trajectory[-self.span(frames) :: self.time_stride])
        return Observation(fields, conditions)

    def targets(self, trajectory: Trajectory, start: int, steps: int) -> Float[Array, "steps *space channel"]:
        """The true frames that a forecast of `steps` from `trajectory[:start]` predicts."""
        sim = self.bind(trajectory)
        stop = start + steps * sim.time_stride
        if start < 1 or steps < 1:
            raise InputError(f"start and steps must be at least 1; got {start} and {steps}")
        if stop > len(trajectory):
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but {steps} steps from start={start} "
                f"at a time stride of {sim.time_stride} need {stop}"
            )
        if gaps := trajectory.gaps(range(start - 1, stop)):
            raise InputError(f"{trajectory.source} has a gap within {steps} steps from start={start}: {gaps[0]}")
        return jnp.asarray(sim.binding.select(trajectory[start - 1 + sim.time_stride : stop : sim.time_stride]))

    def with_interval(self, interval: float | Literal["any"] | None) -> Self:
        """A copy for frames this far apart; or for `any`; or with None, for those that it is next trained on."""
        binding = parse(Binding, vars(self.binding) | {"interval": interval}, "with_interval")
        return self.tied(Tie(binding, self.history_length))

    def with_limits(self, **limits: Any) -> Self:
        """A copy that gives the same results in less memory: with `member_chunk`, `frame_chunk` or `remat="blocks"`."""
        sim = copied(self)
        sim.limits = parse(Limits, limits, "limits")
        return sim

    def with_precision(self, precision: Precision) -> Self:
        """A copy that computes in `float32`, `highest` or `mixed` precision, on the same weights."""
        return set_precision(self, precision)


def overrides(sim: Simulator, method: str) -> bool:
    return getattr(type(sim), method) is not getattr(Simulator, method)


def predict_with(
    sim: Simulator,
    forecaster: Callable[[PyTree, PyTree, PyTree], Array],
    window: Observation,
    draws: PyTree,
    members: int,
) -> Prediction:
    """Sets `forecaster(context, states, a sample's draws)` from each window's history against the rest of it."""
    latents, known = purely(sim, "window_latents")(window), sim.history_length
    history = window if sim.encoder is None else Encoded(latents, *window[1:])

    def sample(history: Observation, target: Array, draws: PyTree) -> tuple[Array, Array, Array, float]:
        context, state = purely(sim, "encode")(history._replace(fields=history.fields[:known]))
        forecast = forecaster(context, for_each_member(state, members), draws)
        if overrides(sim, "decode") != overrides(sim, "to_latent"):
            # One does not undo the other, so frames reach the target's units only by way of physical ones.
            fields = jax.vmap(purely(sim, "decode"), (None, 0))(context, forecast)
            forecast = jax.vmap(purely(sim, "to_latent"))(fields)
        if forecast.shape[1:] != target.shape:
            raise InputError(
                f"advance must give frames of shape {(members, *target.shape)} (member, frame, ...) to fill a "
                f"window of {latents.shape[1]} after a history of {known}; got {forecast.shape}"
            )
        scale, factor = sim.loss_units(context, state)
        scale = jnp.broadcast_to(scale, target.shape)
        weights = jnp.array(sim.loss_weights(context, target), jnp.float32, ndmin=target.ndim)
        return scale[None] * forecast, scale * target, weights, factor

    return Prediction(*jax.vmap(sample, out_axes=(1, 0, 0, None))(history, latents[:, known:], draws))
