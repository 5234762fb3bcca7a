"""The commands that read and write PyTorch checkpoints."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxretro.cli.options import Checkpoint, Overwrite


def convert(
    source: Annotated[Path, Argument(help="A weight file, a run or checkpoint folder, or a hub id.")],
    out: Annotated[Path, Argument(help="The checkpoint folder to write.")],
    config: Annotated[Path | None, Option(help="The config's file, if it is not where upstream keeps it.")] = None,
    revision: Annotated[str | None, Option(help="For a hub id: a branch, tag or commit. [default: main]")] = None,
    family: Annotated[str | None, Option(help="The only family to try. [default: the first that fits]")] = None,
    autoencoder: Annotated[Path | None, Option(help="Lola: the autoencoder's run folder, if not inside.")] = None,
    context: Annotated[int | None, Option(min=1, help="Frames given. [default: as in the config]")] = None,
    jitter: Annotated[bool | None, Option(help="Walrus: shift patches at random. [default: as trained]")] = None,
    patch: Annotated[int | None, Option(help="Walrus: the patch size. [default: by the grid]")] = None,
    lead_time: Annotated[float | None, Option(help="Poseidon: the time of one step. [default: 0.05]")] = None,
    channels: Annotated[
        str | None, Option(help="A trained Poseidon: its input channels in order, with commas.")
    ] = None,
    data: Annotated[Path | None, Option(help="The dataset whose mean and deviation standardise --channels.")] = None,
    binding: Annotated[
        Path | None, Option(help="A trained Poseidon: a YAML file of its channels in order, with their scales.")
    ] = None,
    predicts: Annotated[
        Literal["state", "change"] | None, Option(help="What a trained Poseidon gives. [default: state]")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a PyTorch checkpoint."""
    from jaxretro import checkpoint, converters
    from jaxretro._util.settings import parse, read_yaml
    from jaxretro.core.binding import Binding
    from jaxretro.core.weights import describe_parameters

    checkpoint.require_writable(out, overwrite)
    sim = converters.convert(
        source,
        config=config,
        revision=revision,
        family=family,
        autoencoder=autoencoder,
        context=context,
        jitter=jitter,
        patch=patch,
        lead_time=lead_time,
        channels=None if channels is None else [name.strip() for name in channels.split(",")],
        data=data,
        binding=None if binding is None else parse(Binding, read_yaml(binding), binding),
        predicts=predicts,
    )
    checkpoint.save(sim, out, overwrite=overwrite)
    fields = f" for {', '.join(sim.names)}" if sim.names and not sim.binding.by_position else ""
    print(f"Wrote {out}: {sim.family}{fields}. Parameters: {describe_parameters(sim)}")


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, Argument(help="The folder to write.")],
    allow_differences: Annotated[
        bool, Option("--allow-differences", help="Export even if the PyTorch code would compute something else.")
    ] = False,
    without_noise: Annotated[bool, Option("--without-noise", help="Leave the noise branch out.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint for its family's PyTorch code."""
    from jaxretro import converters

    converters.export(
        checkpoint, out, allow_differences=allow_differences, without_noise=without_noise, overwrite=overwrite
    )
    print(f"Wrote {out}")
