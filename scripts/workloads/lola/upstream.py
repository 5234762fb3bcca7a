"""Lola's workloads in the paper's PyTorch code, which must be importable as `lola`.

Rollouts encode only the given frame and decode only predicted ones, which is less than its own evaluation does.
"""

import itertools

import torch
from lola.autoencoder import get_autoencoder
from lola.crps import CRPS, get_ensemble_predictions
from lola.emulation import decode_traj, emulate_rollout, encode_traj
from lola.surrogate import get_surrogate

from workloads import FIELDS, NOISE, Job, Run, in_torch, normal
from workloads import lola as w


def step(job: Job) -> Run:
    model = _surrogate(job)
    latents, given, label, noise = (in_torch.tensor(job, array) for array in w.training_batch(job.sizes))
    latents = latents.movedim(-1, 1).contiguous()
    mask = given[:, None, :, None, None].expand_as(latents)

    def with_our_noise(*arguments: torch.Tensor, **options: torch.Tensor) -> torch.Tensor:
        return model(*arguments, **options | {"noise": noise.flatten(0, 1)})

    def loss() -> torch.Tensor:
        with in_torch.autocast(job):
            forecast = get_ensemble_predictions(with_our_noise, latents, mask, label, NOISE, 4, latents.device)
        return CRPS()(forecast.float(), latents, mask).mean()

    return in_torch.training(job, model, loss)


def rollout(job: Job) -> Run:
    model, autoencoder, sizes = _surrogate(job), _autoencoder(job), job.sizes
    frame = in_torch.tensor(job, normal("frame", 1, *sizes.grid, len(FIELDS))).movedim(-1, 0).contiguous()

    @torch.no_grad()
    def run() -> torch.Tensor:
        with in_torch.autocast(job):
            latents = _emulate(job, model, encode_traj(autoencoder, frame), sizes.rollout_members, sizes.rollout_frames)
            return decode_traj(autoencoder, latents, batched=True, chunk_size=64, noisy=False).movedim(1, -1)

    return run


def window(job: Job) -> Run:
    model = _surrogate(job)
    latent = in_torch.tensor(job, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 0)
    return in_torch.autocast(job)(lambda: _emulate(job, model, latent, members=4, frames=4).movedim(1, -1))


def decoder(job: Job) -> Run:
    autoencoder = _autoencoder(job)
    latent = in_torch.tensor(job, normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 1).contiguous()
    return torch.no_grad()(in_torch.autocast(job)(lambda: autoencoder.decode(latent, noisy=False).movedim(1, -1)))


def crps(job: Job) -> Run:
    grid = (job.sizes.crps_side,) * 2
    forecast = in_torch.tensor(job, normal("forecast", 1, w.CRPS_MEMBERS, 1, 1, *grid)).requires_grad_()
    truth, loss = in_torch.tensor(job, normal("truth", 1, 1, 1, *grid)), in_torch.compiled(job, CRPS())

    def run() -> torch.Tensor:
        value = loss(forecast, truth).mean()
        torch.autograd.grad(value, forecast)
        return value

    return run


def loader(job: Job) -> Run:
    from the_well.data import WellDataset

    data = WellDataset(path=str(job.scratch / "data"), n_steps_input=w.LOADER_FRAMES - 1, n_steps_output=1)
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**6)
    stream = iter(
        torch.utils.data.DataLoader(
            data, w.LOADER_BATCH, sampler=sampler, num_workers=2, multiprocessing_context="fork"
        )
    )

    def run() -> None:
        for _ in itertools.islice(stream, job.sizes.loader_batches):
            pass

    return run


def _emulate(job: Job, model: torch.nn.Module, latent: torch.Tensor, members: int, frames: int) -> torch.Tensor:
    label = in_torch.tensor(job, w.LABEL).expand(members, -1)
    noises = iter(in_torch.tensor(job, normal("noise", frames // 4, members, NOISE)))

    def emulate(mask: torch.Tensor, given: torch.Tensor, **_: int) -> torch.Tensor:
        return model(given.expand_as(mask), mask=mask, label=label, noise=next(noises))

    return emulate_rollout(emulate, latent.expand(-1, w.WINDOW, -1, -1), w.WINDOW, frames + 1, batch=members)[:, :, 1:]


def _surrogate(job: Job) -> torch.nn.Module:
    sizes = job.sizes
    with torch.device("meta"):
        model = get_surrogate(
            **{"arch": "vit_with_noise", "channels": w.LATENT, "spatial": 3, "attention_heads": 8, "dropout": 0.05},
            **{"hid_channels": sizes.width, "hid_blocks": sizes.blocks, "emb_features": sizes.embedding},
            **{"label_features": len(w.LABEL), "noise_emb_features": NOISE},
        )
    return in_torch.compiled(job, in_torch.filled(job, model))


def _autoencoder(job: Job) -> torch.nn.Module:
    levels = {"hid_channels": job.sizes.levels, "hid_blocks": [job.sizes.level_blocks] * len(job.sizes.levels)}
    with torch.device("meta"):
        model = get_autoencoder(len(FIELDS), w.LATENT, dropout=0.05, identity_init=False, **levels)
    model = in_torch.filled(job, model)
    model.decoder = in_torch.compiled(job, model.decoder)
    return model
