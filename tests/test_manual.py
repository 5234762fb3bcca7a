"""The manual's examples run and give what it says, and its commands, names and links exist."""

import contextlib
import io
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import typer
import write_notebook
import xarray as xr
import yaml
from flax import nnx
from helpers import seeded

import jaxretro
from jaxretro import converters
from jaxretro._util.settings import parse, shipped
from jaxretro.cli.commands import app
from jaxretro.core.family import find_family
from jaxretro.training.job import JobConfig
from jaxretro.training.run_folder import read_metrics

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
BINDING = jaxretro.Binding(channels=(jaxretro.Channel(name="u"),))
KEY = jax.random.key(0)

pytestmark = pytest.mark.usefixtures("one_device")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def run(example, **given):
    """Gives the example's variables."""
    scope = {"jax": jax, "jaxretro": jaxretro} | given
    exec(example, scope)
    return SimpleNamespace(**scope)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """What its commands make, as they stand. The other pages' examples use that too, and so compile little."""
    folder, printed, first = tmp_path_factory.mktemp("tutorial"), io.StringIO(), jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        for name in ("devices", "local_devices"):
            patch.setattr(jax, name, lambda *_, **__: first)
        Path("base.yaml").write_text(*examples("tutorial.md", "yaml"))
        for command in examples("tutorial.md", "sh"):
            app(shlex.split(command)[1:], standalone_mode=False)
    base, sim = (jaxretro.load(folder / "runs" / name) for name in ("base", "retrofitted"))
    train, test = (jaxretro.open_well(folder / "data", split) for split in ("train", "test"))
    return SimpleNamespace(folder=folder, printed=printed.getvalue(), base=base, sim=sim, train=train, test=test)


@pytest.fixture
def well(tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tutorial.folder / "data", "datasets/rayleigh_benard")


def test_tutorial_page(tutorial, monkeypatch):
    monkeypatch.chdir(tutorial.folder)
    (verdict,) = examples("tutorial.md", "text")
    assert verdict in tutorial.printed
    assert verdict.strip() in Path("report/report.html").read_text(encoding="utf-8")
    made = run(*examples("tutorial.md", "python"))
    assert (made.forecast.shape, made.truth.shape) == ((16, 10, 16, 16, 1), (10, 16, 16, 1))
    assert 0 < made.spread[0] < made.spread[-1]
    assert 0 < made.crps[0] < made.crps[-1]
    with xr.open_dataset("forecast.nc") as file:
        np.testing.assert_allclose(file["vorticity"], made.forecast[..., 0], atol=1e-3)


@pytest.mark.usefixtures("well")
def test_readme_page(tutorial, capsys):
    jaxretro.save(tutorial.sim, "runs/rb")
    made = run(examples("README.md", "python")[1])
    assert made.forecast.shape == (16, 4, 16, 16, 1)
    np.testing.assert_array_equal(made.truth, tutorial.test[0][6:10].fields)
    assert 0 < float(capsys.readouterr().out) < abs(made.forecast - made.truth[None]).mean()


@pytest.mark.usefixtures("well")
def test_data_page():
    opening, own_arrays, own_dataset = examples("data.md", "python")
    made = run(opening)
    assert (len(made.data), made.window.fields.shape, made.window.fields.dtype) == (8, (6, 16, 16, 1), np.float32)

    history = run(own_arrays, array=seeded("array", 2, 6, 5, 4)).history
    assert (history.boundaries, history.scalars["Rayleigh"]) == (((2, 2), (0, 0)), 1e8)

    arrays = {"train": seeded("train", 3, 4, 6, 5, 3), "test": seeded("test", 1, 4, 6, 5, 3)}
    run(own_dataset, **arrays)
    written = jaxretro.open_well("datasets/mine", "train")
    np.testing.assert_array_equal([each.fields for each in written], arrays["train"])
    assert [(each.scalars["Reynolds"], each.interval) for each in written] == [(100, 0.5), (200, 0.5), (300, 0.5)]


def test_describing_page(tmp_path):
    values = seeded("runs", 3, 4, 3, 6, 5)
    for name, array in zip(("high_1", "high_2", "low_1"), values, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    short, whole = examples("describing.md", "yaml")
    (tmp_path / "dataset.yaml").write_text(whole)
    (trajectory,) = jaxretro.open_data(tmp_path, "test")
    np.testing.assert_array_equal(trajectory.fields, np.moveaxis(values[1], 1, -1))
    assert (trajectory.scalars["Rayleigh"], trajectory.dataset.attributes_of("velocity_z")) == (1e8, {"units": "m s-1"})
    assert len(jaxretro.open_data(tmp_path, "valid", **yaml.safe_load(short))) == 1


def test_symmetries_page(tutorial):
    forecast = run(*examples("symmetries.md", "python"), base=tutorial.base, history=tutorial.test[0][:1]).forecast
    assert forecast.shape == (16, 10, 16, 16, 1)
    assert forecast.std(axis=0).min() > 0


def test_training_page(tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples("training.md", "python")
    made = run(example.replace('"steps": 2000', '"steps": 2'), base=tutorial.base, data=tutorial.train)
    assert (made.sim.noise_config.features, tutorial.base.is_probabilistic) == (32, False)
    assert [line["network_calls"] for line in read_metrics(Path("runs/rb"), 2)] == [32 * 4, 2 * 32 * 4]


def test_forecasting_page(tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, streamed, as_xarray = examples("forecasting.md", "python")
    given = {"sim": tutorial.sim, "history": tutorial.test[0][:1]}
    forecast, means = run(whole, **given).forecast, run(streamed, **given).means
    assert forecast.shape == (16, 200, 16, 16, 1)
    assert forecast.std(axis=0).min() > 0
    assert len(means) > 1
    assert np.concatenate(means, axis=1).shape == (16, 200, 1)
    np.testing.assert_allclose(means[0][:, :5], forecast[:, :5].mean(axis=(2, 3)), atol=1e-5)
    error = run(as_xarray, sim=tutorial.sim, data=tutorial.test[:2]).error
    assert (error.dims, bool(0 < error[0] < error[-1])) == (("lead",), True)
    assert xr.load_dataset("bands.nc")["vorticity_quantile"].shape == (2, 3, 5, 16, 16)


def test_calibration_page(tutorial):
    given = {"sim": tutorial.sim, "validation": tutorial.test[:2], "test": tutorial.test[2:3]}
    dataset = run(*examples("calibration.md", "python"), **given).dataset
    narrow, wide = dataset["vorticity_upper"][0] - dataset["vorticity_lower"][0]
    assert (narrow < wide).all()


def test_evaluation_page(tutorial):
    given = {"base": tutorial.base, "sim": tutorial.sim, "data": tutorial.test, "train": tutorial.train}
    evaluation = run(*examples("evaluation.md", "python"), **given).evaluation
    assert evaluation.models[:5] == ["base", "ours", "persistence", "climatology", "perturbed"]
    assert evaluation.improvement("ours", "base").low > 10
    with xr.open_dataset(tutorial.folder / "report/scores.nc") as scores:
        np.testing.assert_allclose(evaluation.scores["crps"], scores["crps"], rtol=1e-4)


def forecast_shape(make):
    history = jaxretro.Trajectory(seeded("frame", 1, 8, 8, 1), names=["u"])
    return jax.eval_shape(lambda: jaxretro.rollout(jaxretro.retrofit(make(), key=KEY), history, 3, members=2)).shape


def test_own_model_page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from unet import UNet

    made = run(*examples("own_model.md", "python"))
    assert forecast_shape(lambda: made.UNetSimulator(UNet(1, 4, nnx.Rngs(0)), BINDING)) == (2, 3, 8, 8, 1)


def test_plugins_page():
    (module,), (entry_point,), (config,) = (examples("plugins.md", each) for each in ("python", "toml", "yaml"))
    assert module in (ROOT / "examples/plugin/jaxretro_convnet.py").read_text()
    assert entry_point in (ROOT / "examples/plugin/pyproject.toml").read_text()
    family, job = run(module).FAMILY, parse(JobConfig, yaml.safe_load(config), "plugins.md")
    assert job.family == family.name
    assert forecast_shape(lambda: family.simulator(family.parse(job.model), BINDING, nnx.Rngs(0))) == (2, 3, 8, 8, 1)
    assert all(f"`{field}`" in PAGES["plugins.md"] for field in jaxretro.Family.__dataclass_fields__)


def test_pytorch_tutorial_page(tmp_path, monkeypatch):
    """Runs the notebook, with fewer steps."""
    monkeypatch.chdir(tmp_path)
    notebook, scope = json.loads(write_notebook.NOTEBOOK.read_bytes()), {}
    assert notebook == write_notebook.notebook(PAGES["pytorch_tutorial.md"]), "run scripts/write_notebook.py"
    assert len(examples("pytorch_tutorial.md", "python")[1].splitlines()) < 20
    for code in ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"):
        if code.startswith("!"):
            app(shlex.split(code.replace("train=8 valid=20", "train=2 valid=3"))[1:], standalone_mode=False)
        else:
            exec(code.replace("300", "20"), scope)
    assert scope["forecast"].shape == (16, 10, 16, 16, 1)
    assert scope["forecast"].std(dim=0).min() > 0
    assert 0.7 < scope["covered"] < 1
    short = run(examples("README.md", "python")[0].replace("300", "20"), model=scope["model"])
    assert short.forecast.shape == scope["forecast"].shape


@pytest.mark.usefixtures("well")
def test_pytorch_page(tutorial):
    import torch

    plain, wrapped, finer = examples("pytorch.md", "python")
    model = torch.nn.Conv2d(4, 1, 1)
    made = run(plain, model=model)
    assert jaxretro.load("ckpt/base").history_length == 4

    class Own(torch.nn.Linear):
        def forward(self, frames, reynolds):
            return {"next": super().forward(frames[:, -1]) * reynolds[:, None, None, None]}

    assert run(wrapped, model=Own(1, 1), data=made.data, from_torch=made.from_torch).sim.history_length == 4
    jaxretro.save(made.sim, "runs/rb")
    fine = [jaxretro.Trajectory(seeded("fine", 5, 20, 20, 1), names=made.sim.names)]
    assert run(finer, model=model, fine_data=fine, from_torch=made.from_torch).finer.binding == made.sim.binding


def test_every_page_with_python_has_a_test_above():
    pages = [page for page in PAGES if examples(page, "python")]
    assert {f"test_{page.removesuffix('.md').lower()}_page" for page in pages} <= globals().keys()


def test_the_other_yaml_examples_parse():
    job = parse(JobConfig, yaml.safe_load(*examples("training.md", "yaml")), "training.md")
    assert (find_family(job.family).parse(job.model).width, job.backbone_rate) == (96, 1e-3)
    binding = parse(jaxretro.Binding, yaml.safe_load(*examples("poseidon.md", "yaml")), "poseidon.md")
    assert (binding.names[0], binding.time_stride) == ("density", 2)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")])
def test_commands_name_options_and_configs_that_exist(page):
    commands = typer.main.get_command(app).commands
    text = "\n".join(examples(page, "sh")).replace("\\\n", " ")
    for name, rest in re.findall(r"\bjaxretro (\w+)([^\n&#]*)", text):
        known = {option for each in commands[name].params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= known
        if name == "train" and (config := rest.split()[0]) != "CONFIG" and f"as `{config}`:" not in PAGES[page]:
            assert (ROOT / config).is_file() or shipped(config if "/" in config else f"train/{config}")


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = folder / (target or page)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^(?:#+|:::) (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in (*anchors, *headings), page


def test_paths_in_the_repository_exist():
    """A built site cannot link to these, so they stand in backticks."""
    for page, text in PAGES.items():
        for path in re.findall(r"`((?:\.ci|configs|docs|examples|jaxretro|scripts|tests)/[\w./]*)`", text):
            assert (ROOT / path).exists(), (page, path)


def test_the_reference_lists_every_public_name_and_command():
    python, commands = (
        sorted(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\| (`[^|]*)\|.*\]\(", table, re.MULTILINE))))
        for table in PAGES["reference.md"].split("## Commands")
    )
    assert python == sorted([*jaxretro.__all__, *(f"converters.{name}" for name in converters.__all__)])
    assert commands == sorted(typer.main.get_command(app).commands)


def test_the_api_has_every_public_name():
    assert {*jaxretro.__all__, "converters"} <= set(re.findall(r"^::: jaxretro\.(.*)", PAGES["api.md"], re.MULTILINE))


def test_the_import_order_is_the_one_that_is_enforced():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    assert examples("contributing.md", "text") == [" > ".join(layers) + "\n"]
