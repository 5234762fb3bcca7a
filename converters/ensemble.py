"""A network that jaxretro trained, with its noise branch, in PyTorch. This file needs only torch and safetensors.

    from ensemble import load

    ensemble = load(MyNetwork())  # a copy, with the weights that lie beside this file
    y = ensemble(x)  # as the network is called; each sample draws its own noise
    forecast = ensemble.rollout(history, steps=10, members=16)  # in physical units

`jaxretro export` copies this file as it is. All that differs between models is data, in `ensemble.json`.
"""

import copy
import json
import math
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

DESCRIPTION, NOISE = "ensemble.json", "noise.safetensors"
_TOLERANCE = 1e-4

Weights = Mapping[str, Tensor]

_TRANSFORMS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "identity": (torch.clone, torch.clone),
    "log": (torch.log, torch.exp),
    "log10": (torch.log10, lambda x: 10.0**x),
    "log1p": (torch.log1p, torch.expm1),
    "log_eps": (lambda x: torch.log(x + 1e-6), lambda x: torch.exp(x) - 1e-6),
    "arcsinh": (torch.asinh, torch.sinh),
    "asinh": (torch.asinh, torch.sinh),
    "zeros_like": (torch.zeros_like, torch.zeros_like),
}
# What the hooks need of the call that is under way. It is kept off the modules, so that copies and threads share none.
_running = threading.local()


def load(module: nn.Module, folder: str | os.PathLike[str] | None = None) -> "Ensemble":
    """The ensemble of an export, by default the one that holds this file. `module` is left as it was."""
    from safetensors.torch import load_file

    folder = Path(__file__).parent if folder is None else Path(folder)
    description = json.loads((folder / DESCRIPTION).read_bytes())
    file = folder / description["weights"]
    weights = load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True, mmap=True)
    for key in description["nested_under"]:
        weights = weights[key]
    return build(module, description, weights, load_file(folder / NOISE) if description["sites"] else {})


def build(module: nn.Module, description: dict[str, Any], weights: Weights, noise: Weights) -> "Ensemble":
    """Raises `ValueError` unless the module is the one that was trained."""
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        if description["probe"]:  # in float32 on the CPU, since a GPU may round too much to tell
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                Ensemble(_copied(module, on_cpu=True), description, weights, noise).check(**description["probe"])
        return Ensemble(_copied(module), description, weights, noise)


class Ensemble(nn.Module):
    """A copy of a network, in `eval` mode, whose hooks modulate it with noise.

    Attributes:
        network: the copy, with the trained weights.
        noise_features: the width of the noise; 0 for a deterministic model.
        description: what `ensemble.json` holds, such as the `fields` in their order and with their scales.
    """

    def __init__(self, network: nn.Module, description: dict[str, Any], weights: Weights, noise: Weights) -> None:
        super().__init__()
        self.description, self.network = description, network
        self.noise_features = noise["embedding.0.weight"].shape[1] if noise else 0
        self.embedding, self.heads = nn.Sequential(), nn.ModuleDict()
        if noise:
            self.embedding = _mlp(noise, "embedding").append(nn.LayerNorm(len(noise["embedding.3.weight"])))
            self.heads.update({site["head"]: _mlp(noise, f"heads.{site['head']}") for site in description["sites"]})
            for part in (self.embedding, self.heads):
                part.to(self._like.device, torch.promote_types(self._like.dtype, torch.float32))
        self._fill({f"network.{key}": tensor for key, tensor in weights.items()} | dict(noise))
        self._add_hooks()
        self.eval()

    def forward(self, *args: Any, noise: Tensor | None = None, **kwargs: Any) -> Any:
        """Takes and gives what the network does. `noise` is standard normal, `(batch, noise_features)`."""
        if not self.noise_features:
            if noise is not None:
                raise ValueError("this model is deterministic, and takes no noise")
            return self.network(*args, **kwargs)
        x = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        shape, like = (x.shape[self.description["batch_axis"]], self.noise_features), next(self.embedding.parameters())
        noise = torch.randn(shape, device=like.device) if noise is None else _tensor(noise)
        if noise.shape != shape:
            raise ValueError(f"noise must be (batch, noise), here {shape}; got {tuple(noise.shape)}")
        embedding, calls = self.embedding(noise.to(like)), dict.fromkeys(range(len(self.description["sites"])), 0)
        _running.call = {name: head(embedding) for name, head in self.heads.items()}, calls
        try:
            result = self.network(*args, **kwargs)
        finally:
            _running.call = None
        for index, site in enumerate(self.description["sites"]):
            if calls[index] <= site["call"]:
                raise ValueError(f"noise enters at call {site['call'] + 1} of {site['path']}, which was not made")
        return result

    @torch.no_grad()
    def rollout(
        self,
        history: Any,
        steps: int,
        members: int | None = None,
        *,
        constants: Any = None,
        scalars: Mapping[str, float] | None = None,
        noise: Any = None,
    ) -> Tensor:
        """A forecast `(member, step, *space, channel)` in physical units, calibrated if the simulator was.

        Args:
            history: the data's frames `(time, *space, channel)`, with the channels of `names`. NaN marks solid cells.
            steps: how many to take.
            members: by default 16; or as many as `noise` has; or one, for a deterministic model.
            constants: `(*space, constant)`, if the network takes any.
            scalars: by name, if it takes any.
            noise: `(step, member, noise_features)`. By default it is drawn, as `torch.manual_seed` decides.
        """
        fields, like = self._fields, self._like
        if members is None:
            members = len(noise[0]) if noise is not None else 16 if self.noise_features else 1
        if members > 1 and not self.noise_features:
            raise ValueError("this model is deterministic, so it has one member")
        if min(steps, members) < 1 or (noise is not None and len(noise) != steps):
            raise ValueError("a forecast needs at least one step and one member, and any noise for each of its steps")
        shape, span = (*fields["grid"], len(self.names)), (fields["history"] - 1) * fields["time_stride"] + 1
        if tuple(history.shape[1:]) != shape or len(history) < span:
            wanted = f"{span} or more frames of shape {shape}, with {', '.join(self.names)} last"
            raise ValueError(f"history must be {wanted}; got {tuple(history.shape)}")
        history = _tensor(history[-span :: fields["time_stride"]]).to(like.device)
        solid = history.isnan().all(dim=0).all(dim=-1, keepdim=True)
        state = _normalised(history, fields["channels"], solid).expand(members, *history.shape)
        fixed, others = self._conditions(constants, scalars or {}, solid, members, like)
        keywords = {key: like.new_full((members,), value) for key, value in fields["keywords"].items()}
        changes = [[each["delta_mean"] / each["std"], each["delta_std"] / each["std"]] for each in fields["channels"]]
        mean, std = state.new_tensor(changes).T
        forecast = state.new_empty(members, steps, *state.shape[2:])
        for step in range(steps):
            x = torch.cat([*state.unbind(1), *fixed], dim=-1).movedim(-1, 1).contiguous().to(like)
            y = self(x, *others, noise=None if noise is None else noise[step], **keywords)
            y = (y if isinstance(y, Tensor) else y[0]).movedim(1, -1)[..., : len(self.names)].float()
            y = y * std + mean if fields["predicts"] == "scaled_change" else y
            frame = (y if fields["predicts"] == "state" else state[:, -1] + y).masked_fill(solid, 0)
            state = torch.cat([state[:, 1:], frame[:, None]], dim=1)
            forecast[:, step] = _physical(self._rescaled(frame, step), fields["channels"]).masked_fill(solid, math.nan)
        return forecast

    def interval(self, forecast: Tensor, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The bounds `(step, *space, channel)` that hold the truth with probability `level`, from a `rollout`."""
        calibration, channels, count = self.description["calibration"], self._fields["channels"], len(forecast)
        if not calibration or level not in calibration["levels"] or count < 2:
            levels = calibration["levels"] if calibration else "none, as it is not calibrated"
            raise ValueError(f"an interval needs two or more members, and one of this model's levels: {levels}")
        widths, student, bounds = calibration["widths"][calibration["levels"].index(level)], _student(count, level), []
        for step, frame in enumerate(forecast.unbind(1)):
            values = _normalised(frame, channels)
            floor = self._spread(step, values) * values.new_tensor(calibration["floor"])
            half = student * values.new_tensor(widths[min(step, len(widths) - 1)]) * (values.std(dim=0) + floor)
            bounds.append(_physical(values.mean(dim=0) + torch.stack([-half, half]), channels))
        low, high = torch.stack(bounds, dim=1)
        return low, high

    @property
    def names(self) -> list[str]:
        """The channels of a history and of a forecast."""
        return [channel["name"] for channel in self._fields["channels"]]

    @property
    def _like(self) -> Tensor:
        """Has the network's device and precision."""
        return next((x.real for x in self.network.parameters() if x.real.is_floating_point()), torch.empty(0))

    @property
    def _fields(self) -> dict[str, Any]:
        if not self.description["fields"]:
            raise ValueError("this network's own trainer scales its fields, so call it from there")
        return self.description["fields"]

    def _conditions(
        self, constants: Any, scalars: Mapping[str, float], solid: Tensor, members: int, like: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """What follows the frames among the input's channels, and the arguments that follow the input."""
        channels, names, fixed = self._fields["constants"], self._fields["scalars"], []
        if missing := [name for name in names if name not in scalars]:
            raise ValueError(f"scalars= lacks {', '.join(missing)}")
        if channels:
            shape = (*solid.shape[:-1], len(channels))
            if constants is None or tuple(constants.shape) != shape:
                raise ValueError(f"constants must be {shape}, with {', '.join(c['name'] for c in channels)} last")
            values = _tensor(constants).to(like.device)
            fixed.append(_normalised(values, channels, solid & values.isnan()).expand(members, *shape))
        return fixed, [like.new_tensor([[float(scalars[name]) for name in names]] * members)] if names else []

    def _rescaled(self, frame: Tensor, step: int) -> Tensor:
        """Moves the members to or from their mean. The network goes on from its own frames, and not from these."""
        if not self.description["calibration"] or len(frame) == 1:
            return frame
        mean = frame.masked_fill(frame.isinf(), math.nan).nanmean(dim=0)
        return mean + self._spread(step, frame) * (frame - mean)

    def _spread(self, step: int, members: Tensor) -> Tensor:
        """The fitted factor, less the part that came from the size of the ensembles that it was fitted on."""
        table, fitted, count = *map(self.description["calibration"].get, ("spread", "members")), len(members)
        factor = torch.tensor(table[min(step, len(table) - 1)], dtype=torch.float64)
        lasting = factor**2 * (1 + 1 / fitted) - 1 / fitted
        lasting = lasting if count == fitted else lasting.clamp(min=0)
        return ((lasting + 1 / count).clamp(min=0) / (1 + 1 / count)).sqrt().to(members)

    def _fill(self, weights: dict[str, Tensor]) -> None:
        ours = dict(self.named_parameters(remove_duplicate=False)) | dict(self.named_buffers(remove_duplicate=False))
        faults = {
            "it lacks": [key for key in weights if key not in ours],
            "it also has": [key for key, x in self.named_parameters() if key not in weights and x.numel()],
            "its shapes differ": [
                f"{key} is {tuple(ours[key].shape)} and not {tuple(tensor.shape)}"
                for key, tensor in weights.items()
                if key in ours and ours[key].shape != tensor.shape
            ],
        }
        if found := [f"{kind}: {', '.join(keys[:4])}" for kind, keys in faults.items() if keys]:
            raise self._wrong_module("; ".join(found).replace(" network.", " "))
        for key, tensor in weights.items():
            ours[key].copy_(tensor)

    def _add_hooks(self) -> None:
        modules = dict(self.network.named_modules(remove_duplicate=False))
        for index, site in enumerate(self.description["sites"]):
            if site["path"] not in modules:
                raise self._wrong_module(f"it has no {site['path']}, where noise enters")
            module, hook = modules[site["path"]], partial(_hook, index, site)
            if site["form"].startswith("input"):
                module.register_forward_pre_hook(hook)
            else:
                module.register_forward_hook(hook)

    def check(self, shapes: list[list[int]], result: list[float]) -> None:
        """Weights of the right shapes also fit a module with another activation or padding."""
        noise = probe([shapes[0][0], self.noise_features]) if self.noise_features else None
        try:
            y = self(*map(probe, shapes), noise=noise)
            found, wanted = y.flatten()[sampled(y.numel())], torch.tensor(result)
        except Exception as error:  # the module's own code can raise anything
            raise self._wrong_module(f"on an input of shape {tuple(shapes[0])}, {error}") from error
        if not (error_size := (found - wanted).norm()) <= _TOLERANCE * wanted.norm():
            raise self._wrong_module(
                f"the weights fit, but its result differs by {error_size / wanted.norm():.2g} of its size. Compare its "
                "settings, such as activations and padding, and any tensors that are not in its state_dict"
            )

    def _wrong_module(self, cause: str) -> ValueError:
        return ValueError(f"this {type(self.network).__name__} is not the network that was trained: {cause}")


def _hook(index: int, site: dict[str, Any], module: nn.Module, *given: Any) -> Any:
    """Before a module, `given` is its arguments; and after it, those and its result."""
    if getattr(_running, "call", None) is None:
        raise RuntimeError("call the ensemble, and not its network; and to train it, turn activation checkpointing off")
    modulations, calls = _running.call
    calls[index] += 1
    if calls[index] != site["call"] + 1:
        return None
    value, modulation = given[-1], modulations[site["head"]]
    if isinstance(value, Tensor):
        return _modulated(value, modulation, site)
    return type(value)([_modulated(value[0], modulation, site), *value[1:]])


def _modulated(y: Tensor, modulation: Tensor, site: dict[str, Any]) -> Tensor:
    # An axis may hold other things beside the samples, such as frames or windows.
    axis, batch, channels = site["batch_axis"], len(modulation), y.shape[site["axis"]]
    split = y.unflatten(axis, (site["around"][0], batch, site["around"][1]))
    shape = [1] * split.ndim
    shape[axis + 1], shape[site["axis"] + 2 * (site["axis"] >= axis)] = batch, channels
    scale, shift, *gate = (
        (part if site["axis"] >= axis else part.T).reshape(shape).to(y.dtype) for part in modulation.split(channels, 1)
    )
    if site["form"] == "output":
        split = split * (1 + scale) + shift
    elif site["form"] == "gate":
        split = split * (1 + gate[0])
    else:  # Poseidon's attention, whose windows are padded with tokens of zeros that must stay so
        normalised = nn.functional.layer_norm(split, (channels,))
        kept = normalised if site["form"] == "input_normalised" else split
        split = (kept + scale * normalised + shift) * split.ne(0).any(dim=-1, keepdim=True)
    return split.flatten(axis, axis + 2)


def probe(shape: list[int]) -> Tensor:
    """Numbers between 0 and 2 with no pattern, which are the same on every machine."""
    index = torch.arange(math.prod(shape)) % 16_777_213 + 1000
    return ((index * index * 7919 % 65521 + 1) / 32768).float().reshape(shape)


def sampled(size: int) -> Tensor:
    """Which entries of the result for a probe are compared."""
    return torch.arange(256) * 2_654_435_761 % size


def _copied(module: nn.Module, on_cpu: bool = False) -> nn.Module:
    copies: dict[int, Any] = {}
    for x in tree_leaves([vars(layer) for layer in module.modules()]):
        if on_cpu and isinstance(x, torch.device):
            copies[id(x)] = torch.device("cpu")
        elif isinstance(x, Tensor):  # `deepcopy` itself refuses the results that `weight_norm` leaves on a module
            single = torch.complex64 if x.is_complex() else torch.float32 if x.is_floating_point() else x.dtype
            y = x.detach().to("cpu", single, copy=True) if on_cpu else x.detach().clone()
            copies[id(x)] = nn.Parameter(y, x.requires_grad) if isinstance(x, nn.Parameter) else y
    return deep_copy(module, copies)


def deep_copy(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """Without the wrappers of `DataParallel` and `torch.compile`. What `deepcopy` finds in `copies`, it takes."""
    for layer in reversed(list(module.modules())):
        parallel = isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel)
        if (inner := layer._modules.get("module" if parallel else "_orig_mod")) is not None:
            copies[id(layer)] = copy.deepcopy(inner, copies)
    module = copy.deepcopy(module, copies)
    for layer in module.modules():
        vars(layer).update({name: _rebound(value, copies) for name, value in vars(layer).items()})
    return module


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so a copy's `lambda x: self.conv(x)` would go on calling the original's layer."""

    def rebound(x: Any) -> Any:
        if isinstance(x, MethodType) and id(x.__self__) in copies:
            return MethodType(x.__func__, copies[id(x.__self__)])
        if isinstance(x, FunctionType) and id(x) not in copies:
            copies[id(x)] = x  # it may refer to itself
            defaults, keywords = _rebound(x.__defaults__, copies), _rebound(x.__kwdefaults__, copies)
            cells = _rebound(x.__closure__, copies)
            if cells is not x.__closure__ or defaults is not x.__defaults__ or keywords is not x.__kwdefaults__:
                copies[id(x)] = new = FunctionType(x.__code__, x.__globals__, x.__name__, defaults, cells)
                new.__kwdefaults__, new.__dict__ = keywords, dict(vars(x))
        if isinstance(x, CellType) and id(x) not in copies:
            with suppress(ValueError):  # it is empty
                if (held := _rebound(x.cell_contents, copies)) is not x.cell_contents:
                    copies[id(x)] = CellType(held)
        return copies.get(id(x), x)

    def is_copied(x: Any) -> bool:
        return id(x) in copies

    is_same = all(rebound(x) is x for x in tree_leaves(value, is_copied))
    return value if is_same else tree_map(rebound, value, is_leaf=is_copied)


def _mlp(weights: Weights, name: str) -> nn.Sequential:
    (hidden, inputs), outputs = weights[f"{name}.0.weight"].shape, len(weights[f"{name}.2.weight"])
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def _tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.asarray(values, copy=True)


def _normalised(x: Tensor, channels: list[dict[str, Any]], solid: Tensor | None = None) -> Tensor:
    """With `solid`, its cells become zero, and all others must be finite."""
    pairs = zip(x.float().unbind(-1), channels, strict=True)
    x = torch.stack([(_TRANSFORMS[c["transform"]][0](values) - c["mean"]) / c["std"] for values, c in pairs], dim=-1)
    if solid is not None and not (x := x.masked_fill(solid, 0)).isfinite().all():
        raise ValueError("the fields have values that are not finite, or too small for their logarithm")
    return x


def _physical(x: Tensor, channels: list[dict[str, Any]]) -> Tensor:
    pairs = zip(x.unbind(-1), channels, strict=True)
    return torch.stack([_TRANSFORMS[c["transform"]][1](values * c["std"] + c["mean"]) for values, c in pairs], dim=-1)


def _student(members: int, level: float) -> float:
    """Student's prediction interval. With `t = sqrt(members - 1) tan(angle)`, the density is a power of the cosine."""
    angles = torch.linspace(0, min(math.pi / 2, 10 / math.sqrt(members)), 2**18, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(angles.cos() ** (members - 2))
    return math.sqrt(members - 1 / members) * math.tan(angles[torch.searchsorted(mass, level * mass[-1]) + 1])
