"""Walrus's key table."""

from collections.abc import Iterator

from jaxretro.backbones.walrus import WalrusConfig
from jaxretro.converters.table import CONV, Row, layer, layer_norm, mlp, noise_embedding
from jaxretro.core.noise import NoiseConfig

TRANSPOSED_CONV = "i o ... -> i ... o"


def walrus_rows(config: WalrusConfig, noise: NoiseConfig | None) -> Iterator[Row]:
    blocks = range(config.blocks)
    yield Row("encoder_dummy", "network.input_gain")
    if config.positions:
        yield Row("ape", "network.positions", "1 1 width x y z -> x y z width")
    for axes in config.dimensions:
        yield from _ends(f"embed.{axes}", f"debed.{axes}", f"network.ends.in_{axes}d")
    endings = [".0", ".1", ".2"] if config.rotary == "learned_per_axis" else [""]
    frequencies = [f"{block}.space_mixing.rotary_emb.freqs{ending}" for block in blocks for ending in endings]
    yield Row("blocks.{}", "network.frequencies", blocks=frequencies)
    for target, chosen in [("network.blocks", blocks[:-1]), ("network.last_block", blocks[-1:])]:
        if chosen:
            yield from _time_mixing(f"{target}.time", chosen, config.time_heads or config.heads)
            yield from _space_mixing(f"{target}.space", chosen)
    if noise is not None:
        yield from noise_embedding("noise_mlp")
        for kind in ("time", "space"):
            yield from mlp(
                f"blocks.{{}}.{kind}_mixing.ada_zero", f"network.{kind}_noise.heads", noise.chosen(config.blocks)
            )


def _ends(embed: str, debed: str, target: str) -> Iterator[Row]:
    yield Row(f"{embed}.proj1.weight", f"{target}.embed_outer", CONV)
    yield Row(f"{embed}.norm1.weight", f"{target}.embed_outer_scale")
    yield Row(f"{embed}.proj2.weight", f"{target}.embed_inner", CONV)
    yield Row(f"{embed}.norm2.weight", f"{target}.embed_inner_scale")
    yield Row(f"{debed}.proj1.weight", f"{target}.debed_inner", TRANSPOSED_CONV)
    yield Row(f"{debed}.norm1.weight", f"{target}.debed_inner_scale")
    yield Row(f"{debed}.proj2.weight", f"{target}.debed_outer", TRANSPOSED_CONV)
    yield Row(f"{debed}.proj2.bias", f"{target}.debed_bias")


def _time_mixing(target: str, blocks: range, heads: int) -> Iterator[Row]:
    source = "blocks.{}.time_mixing"
    # Upstream keeps q, k and v together within each head.
    theirs, ours, sizes = "(head three w)", "(three head w)", {"head": heads, "three": 3}
    yield Row(f"{source}.norm1.weight", f"{target}.norm_scale", blocks=blocks)
    yield Row(f"{source}.input_head.weight", f"{target}.qkv.kernel", f"{theirs} i 1 1 1 -> i {ours}", sizes, blocks)
    yield Row(f"{source}.input_head.bias", f"{target}.qkv.bias", f"{theirs} -> {ours}", sizes, blocks)
    yield from layer_norm(f"{source}.qnorm", f"{target}.query_norm", blocks)
    yield from layer_norm(f"{source}.knorm", f"{target}.key_norm", blocks)
    yield Row(f"{source}.rel_pos_bias.relative_attention_bias.weight", f"{target}.lag_bias", blocks=blocks)
    yield from layer(f"{source}.output_head", f"{target}.output", "o i 1 1 1 -> i o", blocks=blocks)


def _space_mixing(target: str, blocks: range) -> Iterator[Row]:
    source = "blocks.{}.space_mixing"
    yield Row(f"{source}.norm1.weight", f"{target}.norm_scale", blocks=blocks)
    yield from layer(f"{source}.fused_ff_qkv", f"{target}.expand", blocks=blocks)
    yield from layer_norm(f"{source}.q_norm", f"{target}.query_norm", blocks)
    yield from layer_norm(f"{source}.k_norm", f"{target}.key_norm", blocks)
    yield Row(f"{source}.attn_out.weight", f"{target}.output.kernel", "o i -> i o", blocks=blocks)
    yield from layer(f"{source}.ff_out", f"{target}.contract", blocks=blocks)
