"""Lola behind the `Simulator` interface: masks, windowed rollout and training windows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from flax import nnx
from jaxtyping import Array, Bool, Float, Key, PyTree

from jaxretro._util.errors import InputError
from jaxretro.backbones.lola.autoencoder import Autoencoder
from jaxretro.backbones.lola.config import LolaConfig
from jaxretro.backbones.lola.fields import require_multiples, scaling_binding
from jaxretro.backbones.lola.label import label_for_data, read_label
from jaxretro.backbones.lola.transformer import Tables, Transformer
from jaxretro.core.binding import Binding
from jaxretro.core.members import member_keys
from jaxretro.core.observation import Encoded, Observation, window_latents
from jaxretro.core.prediction import Prediction
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import Arrays, named_arrays, with_arrays
from jaxretro.layers.chunks import map_frames

_AUTOENCODER = "autoencoder."


class Lola(Simulator):
    denoises: ClassVar[bool] = False

    def __init__(self, config: LolaConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(
            binding,
            history_length=config.context,
            frames_per_call=config.window - config.context,
            window_length=config.window,
            objective="mse" if config.autoencoder or self.denoises else "vmse",
        )
        channels = len(binding.channels)
        self.config = config
        self.autoencoder = (
            Autoencoder(config.autoencoder, channels, config.space_axes, rngs) if config.autoencoder else None
        )
        latent_channels = config.autoencoder.latent_channels if config.autoencoder else channels
        self.transformer = Transformer(config.transformer, latent_channels, config.label_features, self.denoises, rngs)

    @classmethod
    def for_data(
        cls, config: LolaConfig, data: Sequence[Trajectory], key: Key[Array, ""], autoencoder: Any = None
    ) -> "Lola":
        """`autoencoder` is a trained one, or a Lola that holds one. It brings its fields and scales."""
        config = dataclasses.replace(config, label=config.label and label_for_data(config.label, data))
        if autoencoder is None:
            if config.autoencoder:
                raise InputError("a Lola does not train its autoencoder; give a trained one, with autoencoder=")
            return cls.around({}, config, scaling_binding(data), key)
        if getattr(autoencoder, "autoencoder", None) is None:
            raise InputError(f"autoencoder= names a {autoencoder.family} checkpoint that holds no autoencoder")
        if (axes := autoencoder.config.space_axes) != config.space_axes:
            raise InputError(f"the autoencoder has {axes} space axes, so the patch needs {axes + 1} entries")
        trained = {name: x for name, x in named_arrays(autoencoder).items() if name.startswith(_AUTOENCODER)}
        config = dataclasses.replace(config, autoencoder=autoencoder.config.autoencoder)
        return cls.around(trained, config, Binding(channels=autoencoder.binding.channels), key)

    @classmethod
    def around(cls, trained: Arrays, config: LolaConfig, binding: Binding, key: Key[Array, ""]) -> "Lola":
        """With these weights, and the others drawn afresh."""

        def fresh(key: Array) -> Arrays:
            arrays = named_arrays(cls(config, binding, nnx.Rngs(key)))
            return {name: array for name, array in arrays.items() if name not in trained}

        return with_arrays(jax.eval_shape(lambda: cls(config, binding, nnx.Rngs(0))), trained | jax.jit(fresh)(key))

    @property
    def encoder(self) -> tuple[tuple[str, ...], object] | None:
        prefixes = f"{_AUTOENCODER}encoder.", f"{_AUTOENCODER}to_latent."
        return None if self.autoencoder is None else (prefixes, self.config.autoencoder)

    def conditions(self, trajectory: Trajectory) -> Float[np.ndarray | Array, " feature"] | None:
        reduction = self.config.autoencoder.reduction if self.config.autoencoder else 1
        require_multiples(trajectory, [reduction * size for size in self.config.transformer.patch[1:]])
        return None if self.config.label is None else read_label(self.config.label, trajectory)

    def encode(self, history: Observation) -> tuple[Tables, Float[Array, "context *space latent"]]:
        state = history.fields if isinstance(history, Encoded) else self.to_latent(history.fields)
        label = None if history.conditions is None else history.conditions[None]
        return self.transformer.tables((self.config.window, *state.shape[1:-1]), label), state

    def advance(
        self,
        context: Tables,
        state: Float[Array, "member context *space latent"],
        noise: PyTree,
    ) -> tuple[Float[Array, "member context *space latent"], Float[Array, "member new *space latent"]]:
        known = self.config.context
        window = jnp.pad(state, [(0, 0), (0, self.frames_per_call)] + [(0, 0)] * (state.ndim - 2))
        given = jnp.arange(self.config.window) < known
        window = self.complete(context, window, given[None], noise)
        return window[:, -known:], window[:, known:]

    def complete(
        self,
        tables: Tables,
        window: Float[Array, "batch time *space latent"],
        given: Bool[Array, "#batch time"],
        noise: PyTree,
    ) -> Float[Array, "batch time *space latent"]:
        """Predicts a window in which the frames that are not given are zeros."""
        return self.transformer(window, given, tables, self.embed_noise(noise))

    def decode(self, context: Tables, frames: Float[Array, "frame ... latent"]) -> Float[Array, "frame ... channel"]:
        return self.binding.denormalise(frames if self.autoencoder is None else self.autoencoder.decode(frames))

    def predict(
        self,
        window: Observation,
        noise: Float[Array, "batch member noise"] | None,
        keys: Key[Array, " batch"],
        training: bool,
    ) -> Prediction:
        latents = window_latents(self, window)
        mask_keys, dropout_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        given = jax.vmap(self.draw_mask)(mask_keys)
        return self.fill_in(latents, given, window.conditions, noise, dropout_keys if training else None)

    def fill_in(
        self,
        latents: Float[Array, "batch time *space latent"],
        given: Bool[Array, "batch time"],
        label: Float[Array, "batch feature"] | None,
        noise: Float[Array, "batch member noise"] | None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Prediction:
        """Predicts latent windows from their given frames. Members differ in noise and dropout only."""
        members = 1 if noise is None else noise.shape[1]

        def per_member(array: Array) -> Array:
            return repeat(array, "batch ... -> (member batch) ...", member=members)

        tables = self.transformer.tables(latents.shape[1:-1], label)
        if label is not None:
            tables = tables._replace(modulation=jnp.tile(tables.modulation, (1, 1, members, 1)))
        forecast = self.transformer(
            per_member(jnp.where(jnp.expand_dims(given, range(2, latents.ndim)), latents, 0)),
            per_member(given),
            tables,
            self.embed_noise(None if noise is None else rearrange(noise, "batch member n -> (member batch) n")),
            None if dropout_keys is None else self.keys_per_block(dropout_keys, members),
        )
        # As upstream: the CRPS leaves the given frames out, while the deterministic loss counts them.
        weights = ~given if self.is_probabilistic else jnp.ones_like(given)
        weights = jnp.expand_dims(weights, range(2, latents.ndim)).astype(jnp.float32)
        return Prediction(forecast.reshape(members, *latents.shape), latents, weights)

    def draw_mask(self, key: Key[Array, ""]) -> Bool[Array, " time"]:
        """Which frames of a training window are given."""
        mask, window = self.config.mask, self.config.window
        count_key, side_key = jax.random.split(key)
        # A table of the Poisson distribution compiles much faster than `jax.random.poisson`'s rejection loops.
        counts = jnp.arange(256)
        extra = jax.random.choice(count_key, counts, p=jax.scipy.stats.poisson.pmf(counts, mask.rate))
        first = jnp.arange(window) < mask.least + extra % (window - mask.least)
        return jnp.where(jax.random.bernoulli(side_key, mask.forward), first, first[::-1])

    def to_latent(self, fields: Float[Array, "frame ... channel"]) -> Float[Array, "frame ... latent"]:
        fields = self.binding.normalise(fields)
        return fields if self.autoencoder is None else map_frames(self.autoencoder.encode, fields, self.limits)

    def keys_per_block(self, keys: Key[Array, " batch"], members: int) -> Key[Array, "block members_by_batch"]:
        blocks = self.config.transformer.blocks
        fold_in = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (None, 0))
        return fold_in(member_keys(keys, members).ravel(), jnp.arange(blocks))
