"""The manual's examples: its Python runs, and its commands name what exists."""

import re
from pathlib import Path

import jax
import pytest
import typer
from helpers import seeded

import jaxretro
from jaxretro import converters
from jaxretro._util.settings import shipped
from jaxretro.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples_run(page, deterministic, probabilistic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = probabilistic.data
    described = {name: getattr(data[0], name) for name in ("names", "boundaries", "scalars")}
    jaxretro.write_well("datasets/rayleigh_benard", dict.fromkeys(["train", "test"], data[0].fields[None]), **described)
    given = {"jax": jax, "jaxretro": jaxretro, "base": deterministic.sim, "sim": probabilistic.sim}
    given |= {"data": data, "train": data, "history": probabilistic.history, "array": data[0].fields}
    if page == "README.md":
        jaxretro.save(probabilistic.sim, "runs/rb")
        given = {}
    if page == "data.md":
        given |= {"train": seeded("train", 3, 4, 6, 5, 3), "test": seeded("test", 1, 4, 6, 5, 3)}
    for example in examples(page, "python"):
        scope = dict(given)
        exec(example.replace('"steps": 2000, "batch": 32', '"steps": 2, "batch": 2').replace("=200", "=4"), scope)
        made = [value for name, value in scope.items() if name != "__builtins__" and value is not given.get(name)]
        assert made or Path("datasets/mine").is_dir()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")])
def test_commands_name_options_and_configs_that_exist(page):
    commands = typer.main.get_command(app).commands
    text = "\n".join(examples(page, "sh")).replace("\\\n", " ")
    for name, rest in re.findall(r"\bjaxretro (\w+)([^\n&#]*)", text):
        known = {option for each in commands[name].params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= known
        if name == "train" and (config := rest.split()[0]) != "CONFIG":
            assert (ROOT / config).is_file() or shipped(config if "/" in config else f"train/{config}")


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = folder / (target or page)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page


def test_the_reference_lists_every_public_name_and_command():
    python, commands = (
        sorted(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\| (`[^|]*)\|.*\]\(", table, re.MULTILINE))))
        for table in PAGES["reference.md"].split("## Commands")
    )
    assert python == sorted([*jaxretro.__all__, *(f"converters.{name}" for name in converters.__all__)])
    assert commands == sorted(typer.main.get_command(app).commands)
