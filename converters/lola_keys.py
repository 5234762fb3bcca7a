"""Lola's key tables."""

import dataclasses
from collections.abc import Iterator

from jaxretro.backbones.lola import AutoencoderConfig, LolaConfig, LolaDiffusionConfig
from jaxretro.converters.table import CONV, Row, layer, mlp, noise_embedding
from jaxretro.core.noise import NoiseConfig

CONSTANT_MODULATION = "transformer.label.values"
NOISE_HEADS = "transformer.noise.heads"


def emulator_rows(config: LolaConfig, noise: NoiseConfig | None) -> Iterator[Row]:
    if not isinstance(config, LolaDiffusionConfig):
        yield from _transformer_rows(config, noise, has_heads=config.label is not None)
        return
    for row in _transformer_rows(config, noise, has_heads=True):
        yield dataclasses.replace(row, source=f"backbone.{row.source}")
    yield Row("backbone.time_embedding.0.freqs", "level_embedding.frequencies")
    yield from layer("backbone.time_embedding.1", "level_embedding.mlp.hidden")
    yield from layer("backbone.time_embedding.3", "level_embedding.mlp.output")


def _transformer_rows(config: LolaConfig, noise: NoiseConfig | None, has_heads: bool) -> Iterator[Row]:
    sizes = config.transformer
    blocks, block, ours = range(sizes.blocks), "backbone.blocks.{}", "transformer.blocks"
    # Upstream rotates adjacent entries of a head, and we its two halves. Reordering each head's entries in q, k, v and
    # the output projection alike changes no result.
    heads = {"head": sizes.heads, "two": 2 if sizes.rope else 1}

    yield from layer("backbone.in_proj", "transformer.embed")
    yield from layer("backbone.out_proj", "transformer.project")
    yield Row("backbone.positional_embedding.0.freqs", "transformer.frequencies")
    yield from layer("backbone.positional_embedding.2", "transformer.embed_positions")
    qkv = "(n head pair two) i -> i (n head two pair)"
    yield Row(f"{block}.msa.qkv_proj.weight", f"{ours}.qkv.kernel", qkv, {"n": 3, **heads}, blocks)
    output = "o (head pair two) -> (head two pair) o"
    yield from layer(f"{block}.msa.y_proj", f"{ours}.output", output, blocks=blocks, **heads)
    yield from layer(f"{block}.ffn.0", f"{ours}.expand", blocks=blocks)
    yield from layer(f"{block}.ffn.3", f"{ours}.contract", blocks=blocks)
    if sizes.rope:
        yield Row(f"{block}.theta", "transformer.rotary", blocks=blocks)
    if config.label is not None:
        yield from mlp("label_embedding", "transformer.label.embedding")
    if has_heads:
        yield from mlp(f"{block}.ada_zero", "transformer.label.heads", blocks)
    elif noise is None:
        yield Row(f"{block}.ada_zero", CONSTANT_MODULATION, blocks=blocks)
    if noise is not None:
        yield from noise_embedding("noise_embedding")
        # Without labels, upstream's noise takes their heads, whose last bias then holds the constant modulation.
        heads_key = "ada_zero_noise" if has_heads else "ada_zero"
        yield from mlp(f"{block}.{heads_key}", NOISE_HEADS, noise.chosen(sizes.blocks))


def autoencoder_rows(config: AutoencoderConfig) -> Iterator[Row]:
    deepest = len(config.widths) - 1
    yield from layer(f"encoder.descent.{deepest}.{config.blocks[-1] + 1}", "autoencoder.to_latent", CONV)
    yield from layer("decoder.ascent.0.0", "autoencoder.from_latent", CONV)
    for level, (blocks, heads) in enumerate(zip(config.blocks, config.heads, strict=True)):
        descent, encoder = f"encoder.descent.{level}", f"autoencoder.encoder.{level}"
        ascent, decoder = f"decoder.ascent.{deepest - level}", f"autoencoder.decoder.{level}"
        first = int(level == deepest)  # that stage opens with the convolution from the latent
        yield from layer(f"{descent}.0" + (".1" if level else ""), f"{encoder}.link", CONV)
        yield from layer(f"{ascent}.{first + blocks}" + (".0" if level else ""), f"{decoder}.link", CONV)
        for block in range(blocks):
            yield from _residual_block(f"{descent}.{1 + block}", f"{encoder}.blocks.{block}", heads)
            yield from _residual_block(f"{ascent}.{first + block}", f"{decoder}.blocks.{block}", heads)


def _residual_block(source: str, target: str, heads: int) -> Iterator[Row]:
    yield Row(f"{source}.norm.eps", f"{target}.eps")
    yield from layer(f"{source}.ffn.0", f"{target}.expand", CONV)
    yield from layer(f"{source}.ffn.3", f"{target}.contract", CONV)
    if heads:
        yield Row(f"{source}.attn.0.in_proj_weight", f"{target}.attention.qkv.kernel", "o i -> i o")
        yield Row(f"{source}.attn.0.in_proj_bias", f"{target}.attention.qkv.bias")
        yield from layer(f"{source}.attn.0.out_proj", f"{target}.attention.output")
