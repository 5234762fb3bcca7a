"""Poseidon's key table."""

from collections.abc import Iterator

from jaxretro.backbones.poseidon import PoseidonConfig
from jaxretro.converters.table import Blocks, Row, layer, layer_norm

MATRIX = "o i -> i o"


def poseidon_rows(config: PoseidonConfig) -> Iterator[Row]:
    patch, taps = {"a": config.patch, "b": config.patch}, {"a": 5, "b": 5}
    embed = "embeddings.patch_embeddings.projection"
    yield from layer(embed, "network.embed", "o c a b -> (c a b) o", a=config.patch, b=config.patch)
    yield from _norm(config, "embeddings.norm", "network.embedding_norm")
    if config.positions:
        yield Row("embeddings.position_embeddings", "network.positions", "1 token width -> token width")
    for level in range(config.levels):
        target, encoder = f"network.levels.{level}", f"encoder.layers.{level}"
        yield from _stage(config, encoder, f"{target}.encoder", level)
        yield from _stage(config, f"decoder.layers.{config.levels - 1 - level}", f"{target}.decoder", level)
        if config.skips[level]:
            yield from _skip(config, f"residual_blocks.{level}.{{}}", f"{target}.skip.blocks", level)
        if level < config.levels - 1:
            upsample = f"decoder.layers.{config.levels - 2 - level}.upsample"
            yield from _link(config, f"{encoder}.downsample", upsample, f"{target}.link")
    yield Row("patch_recovery.projection.weight", "network.recover.project.kernel", "i c a b -> i (c a b)", patch)
    yield Row("patch_recovery.projection.bias", "network.recover.bias")
    yield Row("patch_recovery.mixup.weight", "network.recover.mix.kernel", "o i a b -> (a b i) o", taps)


def _norm(config: PoseidonConfig, source: str, target: str, blocks: Blocks = None) -> Iterator[Row]:
    if not config.conditioned:
        yield from layer_norm(source, target, blocks)
        return
    for theirs, ours in [("weight", "scale"), ("bias", "bias")]:
        yield Row(f"{source}.{theirs}.weight", f"{target}.{ours}_slope", "width 1 -> width", blocks=blocks)
        yield Row(f"{source}.{theirs}.bias", f"{target}.{ours}", blocks=blocks)


def _stage(config: PoseidonConfig, stage: str, target: str, level: int) -> Iterator[Row]:
    source, target, blocks = f"{stage}.blocks.{{}}", f"{target}.blocks", range(config.depths[level])
    attention = f"{source}.attention.self"
    for name in ("query", "key", "value"):
        yield Row(f"{attention}.{name}.weight", f"{target}.{name}.kernel", MATRIX, blocks=blocks)
        if config.qkv_bias and name != "key":
            yield Row(f"{attention}.{name}.bias", f"{target}.{name}.bias", blocks=blocks)
    yield Row(f"{attention}.logit_scale", f"{target}.log_temperature", "head 1 1 -> head", blocks=blocks)
    positions = f"{attention}.continuous_position_bias_mlp"
    yield from layer(f"{positions}.0", f"{target}.position_hidden", blocks=blocks)
    yield Row(f"{positions}.2.weight", f"{target}.position_output.kernel", MATRIX, blocks=blocks)
    yield from layer(f"{source}.attention.output.dense", f"{target}.output", blocks=blocks)
    yield from layer(f"{source}.intermediate.dense", f"{target}.expand", blocks=blocks)
    yield from layer(f"{source}.output.dense", f"{target}.contract", blocks=blocks)
    # Despite their names, both act after their branch.
    yield from _norm(config, f"{source}.layernorm_before", f"{target}.attention_norm", blocks)
    yield from _norm(config, f"{source}.layernorm_after", f"{target}.mlp_norm", blocks)


def _skip(config: PoseidonConfig, source: str, target: str, level: int) -> Iterator[Row]:
    blocks = range(config.skips[level])
    yield Row(f"{source}.dwconv.weight", f"{target}.filters", "c 1 a b -> c a b", blocks=blocks)
    yield Row(f"{source}.dwconv.bias", f"{target}.filter_bias", blocks=blocks)
    yield from _norm(config, f"{source}.norm", f"{target}.norm", blocks)
    yield from layer(f"{source}.pwconv1", f"{target}.expand", blocks=blocks)
    yield from layer(f"{source}.pwconv2", f"{target}.contract", blocks=blocks)
    yield Row(f"{source}.weight", f"{target}.scale", blocks=blocks)


def _link(config: PoseidonConfig, down: str, up: str, target: str) -> Iterator[Row]:
    # Upstream orders the four cells one way in merging and the other way in unmerging.
    cells = {"a": 2, "b": 2}
    yield Row(f"{down}.reduction.weight", f"{target}.merge.kernel", "o (b a c) -> (c a b) o", cells)
    yield from _norm(config, f"{down}.norm", f"{target}.merge_norm")
    yield Row(f"{up}.upsample.weight", f"{target}.unmerge.kernel", "(a b c) i -> i (c a b)", cells)
    yield from _norm(config, f"{up}.norm", f"{target}.unmerge_norm")
    yield Row(f"{up}.mixup.weight", f"{target}.mix.kernel", MATRIX)
