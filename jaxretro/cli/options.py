"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Checkpoint = Annotated[Path, Argument(help="A checkpoint, or a run folder for its latest.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
