import dataclasses
import functools
import gzip
import json
import logging
import resource
import shutil
import tracemalloc
import zipfile

import chex
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint.format_utils
import yaml
from helpers import DATA, Extrapolator, as_vector, edited_config, relative_error, seeded
from typer.testing import CliRunner

import jaxretro
from jaxretro import InputError, Trajectory
from jaxretro._util.settings import unparse
from jaxretro.checkpoint import describe
from jaxretro.cli.commands import app
from jaxretro.converters import convert, export, exporting
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.family import find_family
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import blank

LOLA, WALRUS, POSEIDON = DATA / "lola/rb_crps/run", DATA / "walrus/periodic_2d", DATA / "poseidon/resampled"
SOURCES = sorted(
    path.parent.relative_to(DATA).as_posix()
    for pattern in (
        "lola/*/run/config.yaml",
        "lola/variants/*/config.yaml",
        "walrus/*/*.yaml",
        "poseidon/*/config.json",
    )
    for path in DATA.glob(pattern)
)
VARIANTS = json.loads(gzip.decompress((DATA / "walrus/variants.json.gz").read_bytes()))
TRANSFORMER = {"patch": [1, 2], "width": 8, "blocks": 3, "heads": 2, "embedding": 4}
SMALL = {
    "lola": {"transformer": TRANSFORMER, "window": 3},
    "lola_diffusion": {"transformer": TRANSFORMER, "context": 2, "diffusion": {"steps": 3, "order": 2}},
    "lola_autoencoder": {"autoencoder": {"latent_channels": 2, "widths": [4], "blocks": [0], "heads": [0]}},
    "walrus": {"fields": {"u": 3}, "width": 24, "blocks": 1, "heads": 2, "inner": 2, "dimensions": [3]},
    "poseidon": {"inputs": 1, "outputs": 1, "size": 8, "width": 4, "depths": [1], "heads": [1], "skips": [0]},
}
NAMED = Binding(channels=(Channel(name="u", mean=0.5, std=2),))
RAW = Binding(channels=(Channel(name="channel 0"),), by_position=True)


remembered = functools.cache(blank)


@pytest.fixture(autouse=True)
def shapes_traced_once(monkeypatch):
    """Tracing a model's shapes again for each way there and back would take most of these tests' time."""
    for module in ("checkpoint", *(f"converters.{name}" for name in ("exporting", "lola", "poseidon", "walrus"))):
        monkeypatch.setattr(f"jaxretro.{module}.blank", remembered)


def small(family, binding=NAMED, noise=None, **changes):
    """With weights large enough for every layer to matter, and nothing to compile."""
    sim = remembered(find_family(family).simulator, find_family(family).parse(SMALL[family] | changes), binding, noise)
    return with_arrays(sim, {name: 0.3 * seeded(name, *array.shape) for name, array in named_arrays(sim).items()})


def tensors_in(folder):
    """By the folder of each weight file and its key, as PyTorch's own readers give them."""
    found = {}
    for path in folder.rglob("*"):
        if path.suffix in (".pth", ".bin", ".safetensors") or path.name == "walrus.pt":
            state = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else torch.load(path)
            state = state["app"]["model"] if path.name == "walrus.pt" else state
            # An export's `autoencoder` is a link, which `rglob` does not follow.
            part = folder / "autoencoder" if path.parent == (folder / "autoencoder").resolve() else path.parent
            found |= {(part.relative_to(folder), key): tensor for key, tensor in state.items()}
    return found


def bits(tensors):
    return {key: (tensor.dtype, tensor.shape, tensor.numpy().tobytes()) for key, tensor in tensors.items()}


def from_upstreams_files(folder, **options):
    """Converts an export from no more than upstream's code sees of it."""
    (folder / "jaxretro.json").unlink()
    return convert(folder, **options)


def config_in(folder, name="config.yaml"):
    return yaml.safe_load((folder / name).read_text())


def assert_same(sim, other):
    assert describe(sim) == describe(other)
    chex.assert_trees_all_equal(named_arrays(sim), named_arrays(other))


@jax.jit
def modulation(sim, noise):
    """All that labels and noise do to Lola's blocks."""
    label = None if sim.config.label is None else jax.numpy.ones((1, 2))
    return sim.transformer.label(label, None) + sim.transformer.noise(sim.embed_noise(noise))


def test_a_standardised_label_becomes_a_raw_one_and_the_interval_comes_back(tmp_path):
    label = {"scalars": ["gamma"], "scales": [[1.4, 0.1]], "boundaries": False}
    sim = small("lola", dataclasses.replace(NAMED, interval=0.5), label=label)
    export(sim, tmp_path)
    history = Trajectory(seeded("u", 1, 4, 1), names=["u"], boundaries="periodic", scalars={"gamma": 1.3})
    assert convert(tmp_path).binding == sim.binding
    theirs, ours = (jaxretro.rollout(each, history, 1) for each in (from_upstreams_files(tmp_path), sim))
    assert relative_error(theirs, ours) < 1e-5


def test_a_relative_walrus_comes_back_and_differs_on_small_fields(tmp_path):
    sim = small("walrus", relative=True)
    export(sim, tmp_path / "large")
    assert convert(tmp_path / "large").config.relative
    with pytest.raises(InputError, match="absolute, which matters for u"):
        export(small("walrus", Binding(channels=(Channel(name="u", std=1e-6),)), relative=True), tmp_path / "small")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", SOURCES)
def test_every_tensor_and_setting_comes_back(name, tmp_path):
    source, out = DATA / name, tmp_path / "out"
    if name == "lola/rb_diffusion/run":
        source = shutil.copytree(source, tmp_path / "source")
        shutil.copytree(DATA / "lola/rb_deterministic/run/autoencoder", source / "autoencoder")
    sim = convert(source)
    if name == "walrus/wall_2d_dcp":
        torch.distributed.checkpoint.format_utils.dcp_to_torch_save(
            source / "checkpoints/step_20", tmp_path / "walrus.pt"
        )
        source = tmp_path
    original = tensors_in(source)
    export(sim, out)
    assert original
    assert bits(tensors_in(out)) == bits(original)
    back = from_upstreams_files(out)
    assert (back.config, back.binding, back.noise_config) == (sim.config, sim.binding, sim.noise_config)


@pytest.mark.parametrize("name", ["bidirectional_with_patch_jitter", "one_frame_in_the_xz_plane", "wide_patches"])
def test_walrus_options_come_back(name, tmp_path):
    folder = edited_config(WALRUS, tmp_path / "run", VARIANTS[name]["changes"])
    state = {key: torch.tensor(seeded(key, *shape)) for key, shape in VARIANTS[name]["shapes"].items()}
    torch.save({"app": {"model": state}}, folder / "walrus.pt")
    sim = convert(folder, context=VARIANTS[name]["history"], jitter=True)
    export(sim, tmp_path / "out")
    assert bits(tensors_in(tmp_path / "out")) == bits(tensors_in(folder))
    assert from_upstreams_files(tmp_path / "out").config == sim.config


def test_a_retrofit_has_the_config_that_the_papers_loader_needs(tmp_path):
    export(convert(LOLA), tmp_path)
    ours, theirs = config_in(tmp_path), config_in(LOLA)["surrogate"] | {"name": "vit", "patch_size": [1, 1, 1]}
    assert ours["surrogate"] == {key: theirs[key] for key in ours["surrogate"]}
    assert ours["ae_run"] == str(tmp_path / "dcae_f4c3")
    assert (tmp_path / "autoencoder").resolve() == tmp_path / "dcae_f4c3"


@pytest.mark.parametrize(
    ("label", "blocks", "arch", "layers"),
    [({}, (1,), "vit_with_noise", "all"), (None, "half", "vit", "all")],
)
def test_noise_that_upstream_holds_in_another_form_gives_the_same_members(label, blocks, arch, layers, tmp_path):
    sim = small("lola", noise=NoiseConfig(features=3, blocks=blocks), label=label)
    export(sim, tmp_path)
    assert [config_in(tmp_path)["surrogate"][key] for key in ("arch", "noise_layers")] == [arch, layers]
    noise = seeded("noise", 2, 3)
    ours = np.asarray(modulation(sim, noise))
    assert relative_error(ours[:, :, 0], ours[:, :, 1]) > 1e-3
    assert relative_error(modulation(from_upstreams_files(tmp_path), noise), ours) < 1e-6


def test_transforms_that_upstream_spells_otherwise(tmp_path):
    channels = Channel(name="u", transform="log10", mean=0.5, std=2), Channel(name="v", transform="asinh")
    sim, fields = small("lola", Binding(channels=channels)), np.exp(seeded("fields", 5, 2))
    export(sim, tmp_path)
    assert config_in(tmp_path)["dataset"]["transform"] == {0: "log", 1: "arcsinh"}
    assert (
        relative_error(from_upstreams_files(tmp_path).binding.normalise(fields), sim.binding.normalise(fields)) < 1e-6
    )


def test_an_autoencoder_alone_serves_a_run(tmp_path):
    autoencoder, sim = small("lola_autoencoder", space_axes=1), small("lola", **SMALL["lola_autoencoder"])
    export(autoencoder, tmp_path / "alone")
    export(sim, tmp_path / "run")
    shutil.rmtree((tmp_path / "run/autoencoder").resolve())
    assert_same(convert(tmp_path / "run", autoencoder=tmp_path / "alone"), sim)


@pytest.mark.parametrize(
    ("family", "binding", "changes", "hint", "option"),
    [
        ("lola_diffusion", NAMED, {}, "overlap=2", {"context": 1}),
        ("poseidon", dataclasses.replace(RAW, time_stride=2), {"lead_time": 0.3}, "time=0.3", {"lead_time": 0.1}),
    ],
)
def test_what_upstream_takes_with_each_call_is_told_and_kept(family, binding, changes, hint, option, tmp_path, caplog):
    sim = small(family, binding, **changes)
    with caplog.at_level(logging.INFO, "jaxretro"):
        export(sim, tmp_path)
    assert hint in caplog.text
    assert_same(convert(tmp_path), sim)
    assert convert(tmp_path, **option).config == dataclasses.replace(sim.config, **option)


def test_a_walrus_that_upstream_cannot_build_is_refused(tmp_path):
    with pytest.raises(InputError, match="heads 8 to 11 wide"):
        export(small("walrus", Binding(), heads=3), tmp_path, allow_differences=True)


def test_a_tied_walrus_takes_its_transforms_and_history_along(tmp_path):
    datasets = [{"name": "clouds", "transforms": {"velocity": "asinh"}, "history": 3}, {"name": "waves"}]
    sim = small("walrus", Binding(), fields={"log10_u": 3}, datasets=datasets)
    names = ["u", "velocity_x", "velocity_y"]
    sim = sim.bind(Trajectory(np.ones((1, 32, 32, 3)), names=names, dataset="clouds"))
    export(sim, tmp_path)
    loader = config_in(tmp_path, "extended_config.yaml")["data"]["module_parameters"]
    assert loader["global_field_transforms"] == {"u": "torch.log10", "velocity": "torch.asinh"}
    assert loader["n_steps_input"] == 3
    back = convert(tmp_path)
    assert (back.binding, back.history_length, back.config.datasets) == (
        sim.binding,
        sim.history_length,
        sim.config.datasets,
    )


def test_a_datasets_shorter_history_survives_upstreams_rounding(tmp_path):
    sim = small("walrus", Binding(), history=49, datasets=[{"name": str(n), "history": n} for n in range(1, 49)])
    export(sim, tmp_path)
    assert from_upstreams_files(tmp_path).config.datasets == sim.config.datasets


def test_a_walrus_for_2d_alone_gets_the_encoder_that_upstream_requires(tmp_path):
    sim = small("walrus", Binding(), dimensions=[2])
    export(sim, tmp_path)
    back = from_upstreams_files(tmp_path)
    assert (back.config.dimensions, back.config.forced_dimension) == ((3,), 3)
    renamed = {name.replace("in_3d", "in_2d"): array for name, array in named_arrays(back).items()}
    chex.assert_trees_all_equal(renamed, named_arrays(sim))


RESERVED = {"fields": {"closed_boundary": 0, "open_boundary": 1, "bias_correction": 2, "u": 3}, "time_heads": 2}


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("walrus", RESERVED | {"binding": Binding(), "patch": 8}, "patch size of 8"),
        ("walrus", RESERVED | {"normalisation": "dataset"}, "stats.yaml"),
        ("poseidon", {"binding": dataclasses.replace(NAMED, grid=(8, 8))}, "down to 8x8.*standardised change"),
        ("poseidon", {"binding": RAW, "residual": True, "conditioned": False}, "adds its input"),
        ("lola", {"label": {"scalars": ["Reynolds"], "logged": ["reynolds"]}}, "logarithms of reynolds"),
    ],
)
def test_a_difference_is_refused_unless_allowed(family, options, reason, tmp_path, caplog):
    sim, out = small(family, **options), tmp_path / "out"
    with pytest.raises(InputError, match=f"{reason}.*--allow-differences"):
        export(sim, out)
    assert not list(tmp_path.iterdir())
    export(sim, out, allow_differences=True)
    assert json.loads((out / "jaxretro.json").read_text())["differences"] == caplog.messages != []
    assert_same(convert(out), sim)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("walrus", {"binding": Binding(), "transforms": {"u": "log_eps"}}, "no log_eps"),
        ("lola", {"binding": Binding(channels=(Channel(name="u", transform="zeros_like"),))}, "replaces u by zeros"),
    ],
)
def test_a_model_that_upstream_lacks_is_always_refused(family, options, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        export(small(family, **options), tmp_path, allow_differences=True)


@pytest.mark.parametrize(
    ("family", "options", "files"),
    [
        ("walrus", RESERVED | {"binding": Binding(), "blocks": 3}, {"walrus.pt", "extended_config.yaml"}),
        ("poseidon", {"depths": [3]}, {"model.safetensors", "config.json"}),
    ],
)
def test_noise_that_upstream_has_no_place_for_goes_into_files_of_its_own(family, options, files, tmp_path):
    sim = small(family, noise=NoiseConfig(features=3, blocks="half"), **options)
    export(sim, tmp_path)
    ours = {"jaxretro.json", "ensemble.py", "ensemble.json", "noise.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == files | ours
    assert_same(convert(tmp_path), sim)
    backbone = tensors_in(tmp_path)
    for site in json.loads((tmp_path / "ensemble.json").read_text())["sites"]:
        assert any(key.startswith(f"{site['path']}.") for _, key in backbone)
    assert not from_upstreams_files(tmp_path).is_probabilistic


def test_a_poseidon_deeper_than_upstreams_is_refused(tmp_path):
    sim = small("poseidon", RAW)
    sim.config = dataclasses.replace(sim.config, size=128, depths=(1,) * 5, heads=(1,) * 5, skips=(0,) * 5)
    with pytest.raises(InputError, match="at most 4 levels"):
        export(sim, tmp_path, allow_differences=True)


def test_losing_the_papers_norm_with_the_noise_is_a_difference(tmp_path):
    export(small("poseidon", RAW, NoiseConfig()), tmp_path / "preserving", without_noise=True)
    sim = small("poseidon", RAW, NoiseConfig(), noise_form="paper")
    with pytest.raises(InputError, match=r"layer norm before attention.*--allow-differences"):
        export(sim, tmp_path / "paper", without_noise=True)
    export(sim, tmp_path / "paper", without_noise=True, allow_differences=True)
    assert "noise_form=paper" in json.loads((tmp_path / "paper/jaxretro.json").read_text())["differences"][0]


def test_a_diffusion_model_has_no_backbone_without_noise(tmp_path):
    with pytest.raises(InputError, match="no noise branch"):
        export(small("lola_diffusion"), tmp_path / "diffusion", without_noise=True)


def described(sim, folder):
    """A checkpoint without its weights."""
    folder.mkdir()
    (folder / "model.json").write_text(json.dumps(unparse(describe(sim))))
    return folder


def test_a_model_of_ones_own_is_refused(tmp_path):
    sim = jax.eval_shape(Extrapolator)
    for source in (sim, described(sim, tmp_path / "own")):
        with pytest.raises(InputError, match="of no family, so there is no PyTorch code"):
            export(source, tmp_path / "out")


def test_the_command_takes_a_run_folder_and_replaces_only_an_export(tmp_path_factory, tmp_path):
    def command(source, *options):
        return str(CliRunner().invoke(app, ["export", str(source), str(tmp_path), *options]).exception or "")

    run, sim = tmp_path_factory.mktemp("run"), small("poseidon", RAW, NoiseConfig())
    jaxretro.save(sim, run / "checkpoints/2")
    export(small("lola"), tmp_path)
    assert "--overwrite" in command(run)
    assert "does not exist" in command(run / "nowhere", "--overwrite")
    assert command(run, "--overwrite", "--allow-differences", "--without-noise") == ""
    assert_same(convert(tmp_path), small("poseidon", RAW))
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "jaxretro.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "logs").mkdir()
    (tmp_path / "data").symlink_to(run)
    assert "holds data, logs, notes.txt" in command(run, "--overwrite")
    (tmp_path / "jaxretro.json").unlink()
    assert "already exists" in command(run, "--overwrite")


def test_refusals_come_before_the_weights_are_read(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="adapted to a dataset"):
        export(described(small("poseidon"), tmp_path / "poseidon"), tmp_path / "out")
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="no space left"):
        export(described(small("lola"), tmp_path / "lola"), tmp_path / "out")


def test_a_failed_write_leaves_the_earlier_export_and_nothing_else(tmp_path, monkeypatch):
    sim, write = small("lola", **SMALL["lola_autoencoder"]), exporting.write_state_dict
    for _ in range(2):
        export(sim, tmp_path / "out", overwrite=True)

    def fail_in_the_second_file(path, *arguments):
        if path.parent.name.startswith("dcae"):
            raise OSError("quota")
        write(path, *arguments)

    monkeypatch.setattr(exporting, "write_state_dict", fail_in_the_second_file)
    with pytest.raises(OSError, match="quota"):
        export(jax.tree.map(np.zeros_like, sim), tmp_path / "out", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same(convert(tmp_path / "out"), sim)


@pytest.mark.parametrize("family", ["lola", "poseidon"])
@pytest.mark.parametrize("share", [0.9, 1], ids=["in the scratch copy", "in the library's writer"])
def test_a_disk_that_fills_up_gives_the_systems_reason(family, share, tmp_path):
    sim = small(family, RAW)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * 4 * as_vector(sim).size), limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            export(sim, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_tensors_are_laid_out_one_at_a_time_and_aligned(tmp_path):
    sim = small("lola", transformer=TRANSFORMER | {"width": 256, "blocks": 8})
    tracemalloc.start()
    export(sim, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "out/state.pth").stat().st_size / 4
    with zipfile.ZipFile(tmp_path / "out/state.pth") as archive:
        assert archive.testzip() is None
    mapped = torch.load(tmp_path / "out/state.pth", mmap=True)
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 64 == 0 for tensor in mapped.values())
