import tomllib
from pathlib import Path

import pytest
import torch

from jaxretro._util.errors import InputError
from jaxretro._util.extras import OLDEST_TORCH, import_extra
from jaxretro.converters import convert


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cu128", "2.10.0a0+b558c98.nv25.11"])
def test_an_old_torch_is_refused_before_it_reads_a_pickle(deterministic, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was read"))
    with pytest.raises(InputError, match=r"is too old.*torch>=2\.10"):
        convert(deterministic.run)


@pytest.mark.parametrize("version", ["2.10.0", "2.10.0+cpu", "2.11.0.dev20260101+cu130", "3.0.0"])
def test_a_newer_torch_is_taken(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert import_extra("torch") is torch


def test_the_extra_installs_a_torch_that_is_taken():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"torch>={OLDEST_TORCH}" in project["optional-dependencies"]["convert"]
