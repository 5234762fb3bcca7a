"""Arguments and options that several commands take, and how they are read."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from jaxretro._util.errors import InputError

Checkpoint = Annotated[Path, Argument(help="A checkpoint, or a run folder for its latest.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]


class Command(TyperCommand):
    """Refuses a repeated option, of which the last would otherwise win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if not isinstance(option, TyperOption) or option.multiple or (option.is_flag and not option.secondary_opts):
                continue  # each counts, or all say the same
            if given.count(option) > 1:
                raise InputError(f"{'/'.join([*option.opts, *option.secondary_opts])} is given twice; give it once")
        return super().parse_args(ctx, args)
