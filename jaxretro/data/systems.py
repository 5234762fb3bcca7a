"""Chaotic systems on a periodic square, as exponax solves them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import exponax
import jax
from jaxtyping import Array, Float, Key

SOLVER_POINTS = 64

Scalars = Mapping[str, Float[Array, ""]]
State = Float[Array, "1 x y"]


class System(ABC):
    """Its state is one scalar on the solver's grid. What is stored is `field`, a scalar or a vector."""

    field: ClassVar[str]
    extent: ClassVar[float]
    solver_step: ClassVar[float]
    frame_interval: ClassVar[float]
    spin_up_frames: ClassVar[int]
    #: Each trajectory draws its parameters uniformly from these.
    ranges: ClassVar[dict[str, tuple[float, float]]]

    @abstractmethod
    def stepper(self, scalars: Scalars) -> exponax.BaseStepper: ...

    @abstractmethod
    def observe(self, state: State) -> Float[Array, "x y *component"]: ...

    def start(self, key: Key[Array, ""]) -> State:
        state = exponax.ic.RandomTruncatedFourierSeries(2, cutoff=5)(SOLVER_POINTS, key=key)
        return state / state.std()

    def draw_scalars(self, key: Key[Array, ""]) -> Scalars:
        keys = jax.random.split(key, len(self.ranges))
        return {
            name: jax.random.uniform(key, minval=low, maxval=high)
            for key, (name, (low, high)) in zip(keys, self.ranges.items(), strict=True)
        }

    def frame_stepper(self, scalars: Scalars) -> Callable[[State], State]:
        stepper = exponax.RepeatedStepper(self.stepper(scalars), round(self.frame_interval / self.solver_step))
        return jax.numpy_rank_promotion("allow")(stepper.step)  # exponax relies on it, whatever the user has set


class Kolmogorov(System):
    """Navier-Stokes flow with drag, forced by a sinusoidal shear."""

    field = "vorticity"
    extent = 2 * math.pi
    solver_step = 0.02
    frame_interval = 0.5
    spin_up_frames = 20
    reynolds = 100.0
    ranges: ClassVar = {"Reynolds": (reynolds, reynolds)}

    def stepper(self, scalars: Scalars) -> exponax.BaseStepper:
        # Third order: at this step the second-order scheme blows up.
        return exponax.stepper.KolmogorovFlowVorticity(
            2, self.extent, SOLVER_POINTS, self.solver_step, diffusivity=1 / self.reynolds, order=3
        )

    def observe(self, state: State) -> Float[Array, "x y"]:
        return state[0]


class KuramotoSivashinsky(System):
    """A flame front of height h: ∂h/∂t = -instability ∇²h - ∇⁴h - |∇h|²/2. Its slope ∇h obeys a closed equation."""

    field = "slope"
    extent = 30.0
    solver_step = 0.1
    frame_interval = 1.0
    spin_up_frames = 60
    ranges: ClassVar = {"instability": (0.75, 1.0)}

    def stepper(self, scalars: Scalars) -> exponax.BaseStepper:
        return exponax.stepper.KuramotoSivashinsky(
            2, self.extent, SOLVER_POINTS, self.solver_step, second_order_scale=scalars["instability"], order=3
        )

    def observe(self, state: State) -> Float[Array, "x y 2"]:
        return exponax.derivative(state, self.extent).transpose(1, 2, 0)


SYSTEMS: dict[str, System] = {"kolmogorov": Kolmogorov(), "kuramoto_sivashinsky": KuramotoSivashinsky()}
