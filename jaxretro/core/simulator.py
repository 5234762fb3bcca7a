"""The interface that rollout, training, evaluation and checkpoints are written against."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Key, PyTree

from jaxretro._util.settings import parse
from jaxretro.core.binding import Binding
from jaxretro.core.calibration import Calibration, say_once
from jaxretro.core.noise import NoiseConfig, normal_noise
from jaxretro.core.observation import Observation, true_frames
from jaxretro.core.prediction import Prediction, predict_with
from jaxretro.core.purity import purely
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.tuning import Limits, Precision, Tunable, set_limits, set_precision
from jaxretro.core.weights import copied


class Simulator(Tunable):
    """A network bound to a dataset. A deterministic model is the case with one member and no noise branch.

    A forecast is `encode`, then `advance` in a loop, then `decode`. Training calls `predict`. A subclass must define
    `encode` and `advance`.

    Args:
        binding: the fields, their scales and the time stride.
        history_length: frames that a forecast starts from.
        frames_per_call: new frames that one `advance` gives; 0 for an autoencoder, which is only trained.
        window_length: frames in one training sample.
        objective: the loss that it trains on while it has no noise branch.
    """

    #: The name of the `Family` that this class has, or inherits. The record sets it.
    family: ClassVar[str | None] = None
    #: Whether `float32` lets a GPU round the operands of matmuls to TF32.
    allows_tf32: ClassVar[bool] = True

    def __init__(
        self, binding: Binding, *, history_length: int, frames_per_call: int, window_length: int, objective: str = "mae"
    ) -> None:
        self.binding, self.deterministic_objective, self.precision = binding, objective, "float32"
        self.history_length, self.frames_per_call, self.window_length = history_length, frames_per_call, window_length
        #: `<id>@<commit>` of the download that the weights descend from.
        self.hub_commit: str | None = None
        #: What `calibrate` fitted for these weights and fields. Forecasts apply it.
        self.calibration: Calibration | None = None
        self.noise_embedding: Any = nnx.data(None)

    # Forecasting

    def conditions(self, trajectory: Trajectory) -> PyTree:
        """What the network takes besides the frames. Raises `InputError` for a trajectory that does not suit it.

        Only trajectories whose conditions have one tree structure share a batch.
        """
        return None

    @abstractmethod
    def encode(self, history: Observation) -> tuple[PyTree, PyTree]:
        """Returns the context, which all calls and members share, and the state that each member starts from."""

    @abstractmethod
    def advance(
        self, context: PyTree, state: PyTree, noise: PyTree
    ) -> tuple[PyTree, Float[Array, "member frame *latent"]]:
        """One network call. `state` has a leading member axis. Returns the next state and the new frames."""

    def decode(self, context: PyTree, frames: Float[Array, "frame *latent"]) -> Float[Array, "frame *space channel"]:
        """Turns frames from `advance` into physical fields, each on its own."""
        return self.binding.denormalise(frames)

    def draw_noise(self, key: Key[Array, ""], members: int) -> PyTree:
        """The draws of one network call. Member k's must not depend on `members`."""
        return self.noise_config and normal_noise(key, members, self.noise_config.features)

    def embed_noise(self, noise: Float[Array, "batch noise"] | None) -> Float[Array, "batch embedding"] | None:
        """What each `Modulation` takes; None for a deterministic model."""
        return None if self.noise_embedding is None or noise is None else self.noise_embedding(noise)

    # Training

    def predict(self, window: Observation, noise: PyTree, keys: Key[Array, " batch"], training: bool) -> Prediction:
        """Forecasts within a batch of windows. `noise` is `draw_noise` per sample; `keys` serve other draws.

        By default, one `advance` from each window's history, with the rest of the window as its target.
        """
        members = 1 if noise is None else jax.tree.leaves(noise)[0].shape[1]
        return predict_with(self, lambda *given: purely(self, "advance")(*given[:3])[1], window, noise, members)

    def to_latent(self, fields: Float[Array, "frame ... channel"]) -> Float[Array, "frame ... latent"]:
        """Physical fields in the units that the loss is taken in: what `decode` undoes."""
        return self.binding.normalise(fields)

    @property
    def encoder(self) -> tuple[tuple[str, ...], object] | None:
        """If `to_latent` is a frozen network, worth a cache: the prefixes of its weights, and its settings."""
        return None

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

    # Meeting data

    def bind(self, trajectory: Trajectory) -> "Simulator":
        """The simulator that forecasts data like this: itself, unless the frames are closer than it was trained on.

        A foundation model also takes its channels here.
        """
        binding = self.binding.paced(trajectory)
        return self if binding is self.binding else self.with_binding(binding)

    def adapt(self, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Simulator":
        """The simulator that training on `data` starts from. Unlike `bind`, it may add weights, drawn from `key`."""
        return self

    def targets(self, trajectory: Trajectory, start: int, steps: int) -> Float[Array, "steps *space channel"]:
        """The true frames that a forecast of `steps` from `trajectory[:start]` predicts."""
        return true_frames(self.bind(trajectory), trajectory, start, steps)

    def with_binding(self, binding: Binding, history_length: int | None = None) -> Self:
        """A copy for other data, on the same weights."""
        sim = copied(self)
        sim.binding, sim.history_length = binding, history_length or self.history_length
        sim.window_length += sim.history_length - self.history_length
        # A foundation model's calibration is for the fields that it has yet to be bound to.
        other_grid = self.binding.channels and binding.grid != self.binding.grid
        if self.calibration and (other_grid or binding.channels not in (self.calibration.channels, ())):
            say_once("The calibration is dropped, since it was fitted for other fields, scales or another grid")
            sim.calibration = None
        return sim

    # Copies and properties, which no subclass needs to change

    def with_calibration(self, calibration: Calibration | None) -> Self:
        """A copy with another calibration; with None, one whose forecasts are the network's own."""
        sim = copied(self)
        sim.calibration = calibration
        return sim

    def calibration_for(
        self, trajectory: Trajectory, perturbation: float | None = 0.0, symmetries: object = False
    ) -> Calibration | None:
        """Its calibration, if that holds for ensembles which are sampled so on data like this.

        `perturbation` is the amplitude of perturbed starts, or None for ones of no known amplitude.
        """
        if self.calibration is None:
            return None
        holds = self.calibration.holds(self.bind(trajectory).binding, trajectory, perturbation, bool(symmetries))
        return self.calibration if holds else None

    def with_interval(self, interval: float | Literal["any"] | None) -> Self:
        """A copy for frames this far apart; or for `any`; or with None, for those that it is next trained on."""
        return self.with_binding(parse(Binding, vars(self.binding) | {"interval": interval}, "with_interval"))

    def with_limits(self, **limits: Any) -> Self:
        """A copy that gives the same results in less memory: with `member_chunk`, `frame_chunk` or `remat="blocks"`."""
        return set_limits(self, parse(Limits, limits, "limits"))

    def with_precision(self, precision: Precision) -> Self:
        """A copy that computes in `float32`, `highest` or `mixed` precision, on the same weights."""
        return set_precision(self, precision)

    @property
    def names(self) -> tuple[str, ...]:
        """The channels of a forecast."""
        return self.binding.names

    @property
    def time_stride(self) -> int:
        """Frames of the data in one step."""
        return self.binding.time_stride

    @property
    def noise_config(self) -> NoiseConfig | None:
        """The settings of the noise branch, if there is one."""
        return None if self.noise_embedding is None else self.noise_embedding.config

    @property
    def is_probabilistic(self) -> bool:
        """Whether its members differ."""
        return self.noise_embedding is not None

    @property
    def _advances_in_latents(self) -> bool:
        """A subclass that replaces only one of `decode` and `to_latent` has frames and targets in different units."""
        return (type(self).decode is Simulator.decode) == (type(self).to_latent is Simulator.to_latent)
