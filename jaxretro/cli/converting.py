"""The commands that read and write PyTorch checkpoints."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxretro.cli.options import Checkpoint, Overwrite


def convert(
    source: Annotated[Path, Argument(help="A weight file, a run or checkpoint folder, or a hub id.")],
    out: Annotated[Path, Argument(help="The checkpoint folder to write.")],
    model: Annotated[
        str | None, Option(help="Your own module: package.module:factory or file.py:factory, which builds it.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="The dataset that gives the fields and scales: of a module, a baseline or a Poseidon.")
    ] = None,
    history: Annotated[int | None, Option(min=1, help="A module: the frames that it takes. [default: 1]")] = None,
    predicts: Annotated[
        Literal["state", "change", "scaled_change"] | None,
        Option(help="What a module or a trained Poseidon gives. [default: state]"),
    ] = None,
    scalars: Annotated[str | None, Option(help="A module: the scalars of its second argument, with commas.")] = None,
    sites: Annotated[
        str | None, Option(help="A module: where noise enters, as PATH or PATH=AXIS, with commas. [default: its norms]")
    ] = None,
    key: Annotated[str | None, Option(help="A module: where the file keeps its weights, if several fit.")] = None,
    config: Annotated[Path | None, Option(help="The config's file, if it is not where upstream keeps it.")] = None,
    revision: Annotated[str | None, Option(help="For a hub id: a branch, tag or commit. [default: main]")] = None,
    family: Annotated[str | None, Option(help="The only family to try. [default: the first that fits]")] = None,
    autoencoder: Annotated[Path | None, Option(help="Lola: the autoencoder's run folder, if not inside.")] = None,
    context: Annotated[int | None, Option(min=1, help="Frames given. [default: as in the config]")] = None,
    jitter: Annotated[bool | None, Option(help="Walrus: shift patches at random. [default: as trained]")] = None,
    patch: Annotated[int | None, Option(help="Walrus: the patch size. [default: by the grid]")] = None,
    lead_time: Annotated[float | None, Option(help="Poseidon: the time of one step. [default: 0.05]")] = None,
    channels: Annotated[
        str | None, Option(help="A module or a trained Poseidon: its input channels in order, with commas.")
    ] = None,
    binding: Annotated[
        Path | None, Option(help="In place of --channels: a YAML file of the channels in order, with their scales.")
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
        model=model,
        history=history,
        scalars=_names(scalars),
        sites=None
        if sites is None
        else {path: axis or None for path, _, axis in (x.partition("=") for x in _names(sites) or ())},
        key=key,
        autoencoder=autoencoder,
        context=context,
        jitter=jitter,
        patch=patch,
        lead_time=lead_time,
        channels=_names(channels),
        data=data,
        binding=None if binding is None else parse(Binding, read_yaml(binding), binding),
        predicts=predicts,
    )
    checkpoint.save(sim, out, overwrite=overwrite)
    fields = f" for {', '.join(sim.names)}" if sim.names and not sim.binding.by_position else ""
    print(f"Wrote {out}: {sim.family}{fields}. Parameters: {describe_parameters(sim)}")


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",")]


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
