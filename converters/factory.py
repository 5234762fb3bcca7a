"""The module that a user's `--model` names. Nothing but that argument ever leads here."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxretro._util.errors import InputError
from jaxretro._util.extras import import_extra


def make_module(model: Any) -> Any:
    """A module of its own, from `package.module:factory`, `file.py:factory`, a factory, or a module to copy."""
    torch = import_extra("torch")
    from jaxretro.converters.capture.modules import plain_copy

    if isinstance(model, torch.nn.Module):
        return plain_copy(model)
    place, _, name = model.rpartition(":") if isinstance(model, str) else ("", "", "")
    if not callable(model) and not (place and name):
        raise InputError(f"the model must be named as package.module:factory or file.py:factory; got {model!r}")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise InputError(f"{place} does not exist")
    try:
        with _importing_from(*([Path(place).parent] if is_file else []), Path.cwd()):
            factory = model if callable(model) else attrgetter(name)(_run(place) if is_file else _imported(place))
            module = factory if isinstance(factory, torch.nn.Module) else factory()
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise InputError(
            f"{model} gave no module: {type(error).__name__}: {error}. It must be a class or a function that takes no "
            "arguments, in a file that does nothing else when it is imported"
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{model} must give a torch.nn.Module, and gave a {type(module).__name__}")
    return module


@contextmanager
def _importing_from(*folders: Path) -> Iterator[None]:
    """As `python file.py` and `python -m` do; an installed command does not look in the current folder."""
    added = [str(folder.resolve()) for folder in folders]
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)


def _imported(name: str) -> ModuleType:
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _run(file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_jaxretro_model_{Path(file).stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
