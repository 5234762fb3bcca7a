"""The interface that rollout, training, evaluation and checkpoints are written against."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key, PyTree

from jaxretro.binding import Binding
from jaxretro.errors import InputError
from jaxretro.layers.precision import Precise, Precision, set_precision
from jaxretro.noise import NoiseEmbedding
from jaxretro.trajectory import Trajectory


class Observation(NamedTuple):
    """What a simulator takes from a trajectory: `(time, *space, channel)` and more. Training adds a batch axis."""

    fields: Float[Array, "... channel"]
    conditions: PyTree


class Prediction(NamedTuple):
    """What an objective compares, in the units that the simulator is trained in."""

    forecast: Float[Array, "member batch time *space channel"]
    target: Float[Array, "batch time *space channel"]
    weights: Float[Array, "#batch #time ... #channel"]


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

    def __init__(self, binding: Binding, *, history_length: int, frames_per_call: int, window_length: int) -> None:
        self.binding = binding
        self.history_length = history_length
        self.frames_per_call = frames_per_call
        self.window_length = window_length
        self.precision = "float32"
        self.noise_embedding: NoiseEmbedding | None = nnx.data(None)

    @abstractmethod
    def encode(self, history: Observation) -> tuple[PyTree, PyTree]:
        """Returns the context, which all calls and members share, and the state that each member starts from."""

    @abstractmethod
    def advance(
        self, context: PyTree, state: PyTree, noise: PyTree
    ) -> tuple[PyTree, Float[Array, "member frame *latent"]]:
        """One network call. `state` has a leading member axis. Returns the next state and the new frames."""

    @abstractmethod
    def predict(self, window: Observation, noise: PyTree, keys: Key[Array, " batch"], training: bool) -> Prediction:
        """Forecasts within a batch of windows. `noise` is `draw_noise` per sample; `keys` serve other draws."""

    def decode(self, context: PyTree, frames: Float[Array, "frame *latent"]) -> Float[Array, "frame *space channel"]:
        """Turns frames from `advance` into physical fields, each on its own."""
        return self.binding.denormalise(frames)

    def conditions(self, trajectory: Trajectory) -> PyTree:
        """What the network takes besides the frames. Raises `InputError` for a trajectory that does not suit it."""
        return None

    def draw_noise(self, key: Key[Array, ""], members: int) -> PyTree:
        """The draws of one network call. Member k's must not depend on `members`."""
        if self.noise_embedding is None:
            return None
        shape = (self.noise_embedding.config.features,)
        return jax.vmap(lambda member: jax.random.normal(jax.random.fold_in(key, member), shape, jnp.float32))(
            jnp.arange(members)
        )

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
    def names(self) -> tuple[str, ...]:
        """The channels of a forecast."""
        return self.binding.names

    @property
    def time_stride(self) -> int:
        return self.binding.time_stride

    def span(self, frames: int) -> int:
        """How many frames of data it takes to hold `frames` at our time stride."""
        return (frames - 1) * self.time_stride + 1

    def check(self, trajectory: Trajectory, frames: int) -> None:
        """Refuses a trajectory that does not suit us or is too short to give `frames`. Reads no frame."""
        self.binding.locate(trajectory)
        self.conditions(trajectory)
        if len(trajectory) < self.span(frames):
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but {self.span(frames)} are needed "
                f"({frames} at a time stride of {self.time_stride})"
            )

    def observe(self, trajectory: Trajectory, frames: int) -> Observation:
        """Reads the last `frames` frames at our time stride."""
        self.check(trajectory, frames)
        fields: Any = self.binding.select(trajectory[-self.span(frames) :: self.time_stride])
        return Observation(fields, self.conditions(trajectory))

    def targets(self, trajectory: Trajectory, start: int, steps: int) -> Float[Array, "steps *space channel"]:
        """The true frames that a forecast of `steps` from `trajectory[:start]` predicts."""
        stop = start + steps * self.time_stride
        if start < 1 or steps < 1:
            raise InputError(f"start and steps must be at least 1; got {start} and {steps}")
        if stop > len(trajectory):
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but {steps} steps from start={start} "
                f"at a time stride of {self.time_stride} need {stop}"
            )
        return jnp.asarray(self.binding.select(trajectory[start - 1 + self.time_stride : stop : self.time_stride]))

    def with_precision(self, precision: Precision) -> Self:
        """A copy that computes in `float32`, `highest` or `mixed` precision, on the same weights."""
        return set_precision(self, precision)
