"""Lola's workloads in the paper's PyTorch code, which must be importable as `lola`.

Rollouts encode only the given frame and decode only predicted ones, which is less than its own evaluation does.
"""

import h5py
import torch
from lola.autoencoder import get_autoencoder
from lola.crps import CRPS, get_ensemble_predictions
from lola.emulation import decode_traj, emulate_rollout, encode_traj
from lola.surrogate import get_surrogate

from workloads import NOISE, Job, Work, in_torch, normal, shared
from workloads import lola as w


def step(job: Job) -> Work:
    model, members = _surrogate(job), job.sizes.step_members
    latents, given, label, noise = (in_torch.tensor(job, array) for array in w.training_batch(job.sizes))
    latents = latents.movedim(-1, 1).contiguous()
    mask = given[:, None, :, None, None].expand_as(latents)

    def with_our_noise(*arguments: torch.Tensor, **options: torch.Tensor) -> torch.Tensor:
        return model(*arguments, **options | {"noise": noise.flatten(0, 1)})

    def loss() -> torch.Tensor:
        with in_torch.autocast(job):
            forecast = get_ensemble_predictions(with_our_noise, latents, mask, label, NOISE, members, latents.device)
        return CRPS()(forecast.float(), latents, mask).mean()

    return in_torch.training(job, model, loss)


def window(job: Job) -> Work:
    model = _surrogate(job)
    latent = in_torch.tensor(job, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 0)
    return in_torch.inference(job, lambda: _emulate(job, model, latent, members=4, frames=4).movedim(1, -1))


def decoder(job: Job) -> Work:
    autoencoder = _autoencoder(job)
    latent = in_torch.tensor(job, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 1).contiguous()
    return in_torch.inference(job, lambda: autoencoder.decode(latent, noisy=False).movedim(1, -1))


def latents(job: Job) -> Work:
    autoencoder = _autoencoder(job)
    in_torch.compiled(job, autoencoder.encoder)

    def run() -> None:
        frames = in_torch.read_trajectory(job, job.scratch / "dataset" / "train" / shared.FILE)
        with h5py.File(job.scratch / "latents.hdf5", "w") as file:
            file["state"] = in_torch.to_numpy(autoencoder.encode(frames.movedim(-1, 1)))

    return in_torch.inference(job, run)


def crps(job: Job) -> Work:
    forecast, truth = (in_torch.tensor(job, array) for array in shared.crps_inputs(job))
    forecast, loss = forecast[None, :, None, None].requires_grad_(), in_torch.compiled(job, CRPS())

    def run() -> torch.Tensor:
        value = loss(forecast, truth[None, None, None]).mean()
        torch.autograd.grad(value, forecast)
        return value

    return Work(run)


def forecaster(job: Job) -> in_torch.Forecaster:
    model, autoencoder = _surrogate(job), _autoencoder(job)

    @in_torch.autocast(job)
    def forecast(history: torch.Tensor) -> torch.Tensor:
        latent = encode_traj(autoencoder, history.movedim(-1, 0).contiguous())
        latents = _emulate(job, model, latent, job.workload.members, job.sizes.rollout_frames)
        return decode_traj(autoencoder, latents, batched=True, chunk_size=64, noisy=False).movedim(1, -1)

    return forecast


def field_crps(members: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return CRPS()(members[None, :, None, None], truth[None, None, None]).mean()


def _emulate(job: Job, model: torch.nn.Module, latent: torch.Tensor, members: int, frames: int) -> torch.Tensor:
    label = in_torch.tensor(job, w.LABEL).expand(members, -1)
    noises = iter(in_torch.tensor(job, w.rollout_noise(members, frames)))

    def emulate(mask: torch.Tensor, given: torch.Tensor, **_: int) -> torch.Tensor:
        return model(given.expand_as(mask), mask=mask, label=label, noise=next(noises))

    return emulate_rollout(emulate, latent.expand(-1, w.WINDOW, -1, -1), w.WINDOW, frames + 1, batch=members)[:, :, 1:]


def _surrogate(job: Job) -> torch.nn.Module:
    with torch.device("meta"):
        model = get_surrogate(**w.original_surrogate(job.sizes))
    return in_torch.compiled(job, in_torch.filled(job, model))


def _autoencoder(job: Job) -> torch.nn.Module:
    with torch.device("meta"):
        model = get_autoencoder(**w.original_autoencoder(job.sizes))
    model = in_torch.filled(job, model)
    model.decoder = in_torch.compiled(job, model.decoder)
    return model
