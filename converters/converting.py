"""A PyTorch checkpoint to a simulator, by the converter of the family that recognises it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro.converters.branch import with_exported_branch
from jaxretro.converters.hub import locate
from jaxretro.converters.imported import OPTIONS, convert_module
from jaxretro.converters.record import record_folder
from jaxretro.converters.source import CONFIGS, Source, find_configs, read_values
from jaxretro.core.family import BUILT_IN, family_names, find_family
from jaxretro.core.simulator import Simulator

log = logging.getLogger(__name__)

_OWN = "For a PyTorch module of your own, name its code with --model package.module:factory"


@dataclass(frozen=True, kw_only=True)
class Converter:
    """How a family reads its PyTorch checkpoints. The family's record names it.

    Attributes:
        recognises: whether a source is of this family.
        convert: gives the simulator from a source, and the options that were given as keywords.
        options: the names of those that it takes.
        configs: its config's file names, besides `extended_config.yaml`, `config.yaml` and `config.json`.
        hub: by id on the Hugging Face hub, the config, and weight files of which the first that exists is taken.
            An id that ends in `*` stands for all that begin so.
    """

    recognises: Callable[[Source], bool]
    convert: Callable[..., Simulator]
    options: Sequence[str] = ()
    configs: Sequence[str] = ()
    hub: Mapping[str, Sequence[str]] = field(default_factory=dict)


def convert(
    source: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    family: str | None = None,
    model: Any = None,
    **options: Any,
) -> Simulator:
    """Converts a PyTorch checkpoint exactly. Nothing in the files is run as code.

    Args:
        source: a weight file, a run or checkpoint folder, or a hub id. Its config tells the family.
        config: the config's file, if it is not where upstream keeps it.
        revision: for a hub id, a branch, a tag or a commit. The simulator records the commit as `hub_commit`.
        family: the only one to try, where several would recognise the source.
        model: for a module of your own, what builds it: `package.module:factory`, `file.py:factory`, a callable or
            a module. The options are then `data`, `key`, `channels` and those of `from_torch`.
        **options: those that the family's converter takes, such as `context`. None stands for the default.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if model is not None:
        others = {"config": config, "revision": revision, "family": None if family == "imported" else family}
        _require_options(given | {name: x for name, x in others.items() if x}, OPTIONS, "a module named by --model")
        if not Path(source).exists():
            raise InputError(f"{source} does not exist")
        return convert_module(Path(source), model, **given)
    converters = _installed_converters() if family is None else {family: _converter_of(family)}
    repositories = {name: files for each in converters.values() for name, files in each.hub.items()}
    path, commit = locate(Path(source), revision, repositories)
    family, opened = _recognise(path, None if config is None else Path(config), converters)
    _require_options(given, converters[family].options, f"{source} is of the family {family}, which")
    sim = with_exported_branch(converters[family].convert(opened, **given), record_folder(opened))
    sim.hub_commit = commit
    return sim


def _require_options(given: Iterable[str], options: Sequence[str], subject: str) -> None:
    if foreign := [name for name in given if name not in options]:
        raise InputError(f"{subject} takes no {listing(foreign)}; its options are {listing(options, 99)}")


def _converter_of(family: str) -> Converter:
    if (name := find_family(family).converter) is None:
        raise InputError(f"the family {family} has no converter")
    if not isinstance(converter := resolve_name(name), Converter):
        raise InputError(f"{name}, the converter of the family {family}, must be a jaxretro.converters.Converter")
    return converter


def _installed_converters() -> dict[str, Converter]:
    """The built-in ones first, so that no plug-in takes their checkpoints."""
    converters = {}
    for family in sorted(family_names(), key=lambda name: name not in BUILT_IN):
        with _passing_over_a_broken_plug_in(family):
            if find_family(family).converter:
                converters[family] = _converter_of(family)
    return converters


def _recognise(path: Path, config: Path | None, converters: Mapping[str, Converter]) -> tuple[str, Source]:
    names = [name for converter in converters.values() for name in converter.configs]
    files = find_configs(path, config, names)
    for file in (*files, None):
        source = Source(path, file, read_values(file)) if file else Source(path, path, {})
        for family, converter in converters.items():
            with _passing_over_a_broken_plug_in(family):
                if converter.recognises(source):
                    return family, source
    if files:
        raise InputError(f"{files[0]} is not the config of a family that converts: {listing(converters, 99)}. {_OWN}")
    raise InputError(
        f"{config or path} comes with none of {listing([*CONFIGS, *names], 99)}. "
        f"Weights convert only with their config; name its file with --config or config=. {_OWN}"
    )


@contextmanager
def _passing_over_a_broken_plug_in(family: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # another package's code can raise anything
        if family in BUILT_IN:
            raise
        log.warning("The family %s is passed over, since its package fails: %r", family, error)
