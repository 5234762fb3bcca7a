"""A module's weights, found in a file as people save them: bare, or inside what a trainer keeps."""

import logging
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, by, listing
from jaxretro._util.extras import import_extra
from jaxretro.converters.torch_file import load_safetensors, load_tensors, plain_key, unwrapped

log = logging.getLogger(__name__)

_DEPTH = 6


class _StandIn:
    """What is built in place of any object in the file, such as a trainer's settings, so that none of its code runs."""

    def __new__(cls, *arguments: Any) -> Any:
        # A subclass of dict is made without arguments, and PyTorch gives items to no other class.
        return super().__new__(cls) if arguments else OrderedDict()

    def __setstate__(self, state: Any) -> None:
        pass


def load_into(module: Any, path: Path, key: str | None = None) -> None:
    """`key` is what precedes the module's own names in the file, where several sets of weights would fit."""
    torch = import_extra("torch")
    state = module.state_dict(keep_vars=True)
    own = {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    saved = read_tensors(path)
    if not any(isinstance(each, torch.Tensor) for each in saved.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path)")
    found = _best_fit(own, saved, path, None if key is None else plain_key(f"{key.rstrip('.')}.").lstrip("."))
    try:
        torch.nn.Module.load_state_dict(module, found, strict=False)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the {type(module).__name__}: {error}") from None


def read_tensors(path: Path) -> dict[str, Any]:
    """By their dotted paths in the file, without what wrappers add."""
    if path.suffix == ".safetensors":
        return unwrapped(load_safetensors(path), path)
    serialization, stand_ins = import_extra("torch").serialization, []
    with suppress(ValueError, RuntimeError, zipfile.BadZipFile):  # loading says what is wrong with the file
        for name in serialization.get_unsafe_globals_in_checkpoint(path):
            stand_ins.append(((lambda *_: OrderedDict()) if name == "collections.defaultdict" else _StandIn, name))
    with serialization.safe_globals(stand_ins):
        return unwrapped(dict(_flattened(load_tensors(path, path), ())), path)


def _flattened(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, import_extra("torch").Tensor | _StandIn):
        yield ".".join(path), value
    elif isinstance(value, dict | list | tuple) and len(path) < _DEPTH:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(name).endswith(("_metadata", "_extra_state")):  # the first is neuraloperator's
                yield from _flattened(item, (*path, str(name)))


def _best_fit(own: dict[str, Any], saved: dict[str, Any], path: Path, key: str | None) -> dict[str, Any]:
    """Either side may have a prefix that the other lacks: a trainer's in the file, or a wrapper's in the module."""
    names = {plain_key(name): name for name in own}
    outer = [prefix for prefix in _prefixes(next(iter(names), "")) if all(name.startswith(prefix) for name in names)]
    matches = defaultdict[tuple[str, str], dict[str, str]](dict)
    for name in saved:
        for theirs in _prefixes(name):
            for ours in outer:
                if key in (None, theirs) and (target := ours + name.removeprefix(theirs)) in names:
                    matches[theirs, ours][names[target]] = name
    if not matches:
        raise InputError(
            f"{path} has none of the module's weights{f' under {key!r}' if key else ''}: the module has "
            f"{listing(own, 3)}, and the file has {listing(saved, 6)}"
        )
    most = max(map(len, matches.values()))
    # Of prefixes that select the same tensors, the shortest leaves none of the file's weights unnoticed.
    best = {
        tuple(each.values()): (theirs, each) for (theirs, _), each in sorted(matches.items())[::-1] if len(each) == most
    }
    faults = {theirs: _faults(own, saved, theirs, each) for theirs, each in best.values()}
    fitting = {theirs: each for theirs, each in sorted(best.values(), key=str) if not faults[theirs]}
    if not fitting:
        raise InputError(f"{path} does not fit the module; {min(faults.values(), key=len)}")
    if len(fitting) > 1:
        choices = listing(repr(each.removesuffix(".")) for each in fitting)
        raise InputError(f"{path} holds several sets of weights that fit: {choices}. Name one with --key or key=")
    ((theirs, chosen),) = fitting.items()
    if theirs:
        log.info("Taking the weights under %s", theirs.removesuffix("."))
    return {ours: saved[name] for ours, name in chosen.items()}


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def _faults(own: dict[str, Any], saved: dict[str, Any], prefix: str, chosen: dict[str, str]) -> str:
    """A tied weight needs only one of its names, and BatchNorm's count changes no result."""
    is_lazy, filled, used = import_extra("torch").nn.parameter.is_lazy, {id(own[x]) for x in chosen}, {*chosen.values()}
    sized = {name: tuple(tensor.shape) for name, tensor in own.items() if not is_lazy(tensor)}
    needed = [name for name in own if not name.endswith("num_batches_tracked") and 0 not in sized.get(name, ())]
    problems = {
        "unknown keys": [name for name in saved if name.startswith(prefix) and name not in used],
        "missing keys": [name for name in needed if id(own[name]) not in filled],
        "wrong shapes": [
            f"{name} is {by(shape)} but should be {by(sized[ours])}"
            for ours, name in chosen.items()
            if (shape := tuple(getattr(saved[name], "shape", ()))) != sized.get(ours, shape)
        ],
    }
    return "; ".join(f"{kind}: {listing(keys, 4)}" for kind, keys in problems.items() if keys)
