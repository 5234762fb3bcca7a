"""The optimiser, with one rate for the backbone and one for new weights, and the schedules that scale both."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxretro.core.family import nearest_family
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import Arrays, Group, named_arrays
from jaxretro.training.config import TrainConfig


def make_optimizer(config: TrainConfig, groups: Mapping[str, Group]) -> optax.GradientTransformation:
    """At the peak rates. The step applies `rate_factor` itself, so that skipping one shifts no schedule."""

    def at(rate: float) -> optax.GradientTransformation:
        eps = {} if config.optimizer == "lion" else {"eps": config.eps}
        return getattr(optax, config.optimizer)(rate, *config.betas, weight_decay=config.weight_decay, **eps)

    rates = {"backbone": at(config.backbone_rate), "new": at(config.noise_rate)}
    return optax.multi_transform(rates, dict(groups))


def groups_for_data(given: Simulator, adapted: Simulator, *kinds: Trajectory) -> dict[str, Group]:
    """Weights that no kind of data uses are frozen, and those that adapting to it has reshaped count as new."""
    unused_by = nearest_family(adapted).unused_weights
    unused = tuple(set.intersection(*(set(unused_by(adapted.bind(each), each)) for each in kinds)))
    before = named_arrays(given)
    groups: dict[str, Group] = {}
    for name, array in named_arrays(adapted).items():
        if name.startswith(unused):
            groups[name] = "frozen"
        elif name not in before or before[name].shape != array.shape:
            groups[name] = "new"
    return groups


def rate_factor(config: TrainConfig, step: Int[Array, ""]) -> Float[Array, ""]:
    """The schedule after `step` steps. As upstream, it changes once per epoch, here `steps / epochs` steps."""
    first_steps = -(-np.arange(config.epochs) * config.steps // config.epochs)
    epoch = jnp.searchsorted(first_steps.astype(np.int32), step, side="right", method="compare_all") - 1
    return jnp.asarray(epoch_factors(config), jnp.float32)[epoch]


def moved_average(average: Arrays, parameters: Arrays, decay: float, step: Int[Array, ""]) -> Arrays:
    """Early on it decays faster, so that it reaches back over a tenth of the steps and forgets the first weights."""
    share = jnp.maximum(1 - decay, 9 / (10 + step))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, parameters)


def epoch_factors(config: TrainConfig) -> Float[np.ndarray, " epoch"]:
    epoch, total, warmup, cooldown = np.arange(config.epochs), config.epochs, config.warmup, config.cooldown
    if config.schedule == "cosine":  # Lola's
        return np.minimum(1, (epoch + 1) / (warmup + 1)) * (1 + np.cos(np.pi * epoch / total)) / 2

    def decay(epochs: Any) -> np.ndarray:  # Walrus's
        return 1 / (1 + np.sqrt(np.maximum(epochs, 0) + 128) - np.sqrt(128))

    cooled = np.maximum(epoch - (total - cooldown) - 1, 0) / max(cooldown, 1)
    return np.select(
        [epoch < warmup, epoch <= total - cooldown],
        [0.1 + 0.9 * epoch / max(warmup, 1), decay(epoch - warmup)],
        decay(total - cooldown) * (1 - np.sqrt(cooled)),
    )


def named_moments(state: optax.OptState) -> Arrays:
    """AdamW's state as `count`, `mu.<parameter>` and `nu.<parameter>`: names that do not depend on Optax's nesting."""
    return {_moment_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def with_moments(state: optax.OptState, moments: Arrays) -> optax.OptState:
    return jax.tree.map_with_path(lambda path, _: moments[_moment_name(path)], state)


def _moment_name(path: tuple[Any, ...]) -> str:
    name = jax.tree_util.keystr(path[-2:], simple=True, separator=".")
    return name if name.startswith(("mu.", "nu.")) else "count"
