"""The commands that read and write PyTorch checkpoints."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxretro.cli.options import Checkpoint, Overwrite


def convert(
    source: Annotated[Path, Argument(help="A weight file, a run or checkpoint folder, or a hub id.")],
    out: Annotated[Path, Argument(help="The checkpoint folder to write.")],
    autoencoder: Annotated[Path | None, Option(help="Lola: the autoencoder's run folder, if not inside.")] = None,
    context: Annotated[int | None, Option(min=1, help="Frames given. [default: Lola 1, Walrus as trained]")] = None,
    jitter: Annotated[bool | None, Option(help="Walrus: shift patches at random. [default: as trained]")] = None,
    patch: Annotated[int | None, Option(help="Walrus: the patch size. [default: by the grid]")] = None,
    lead_time: Annotated[float | None, Option(help="Poseidon: the time of one step. [default: 0.05]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a PyTorch checkpoint."""
    from jaxretro import checkpoint, converters
    from jaxretro.weights import describe_parameters

    checkpoint.require_writable(out, overwrite)
    sim = converters.convert(
        source, autoencoder=autoencoder, context=context, jitter=jitter, patch=patch, lead_time=lead_time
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
