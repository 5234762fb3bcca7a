"""Retrofits the U-Net beside this file: python examples/retrofit_unet.py OUT"""

import sys

import jax
from unet import drifting_waves, pretrained

import jaxretro


class UNetSimulator(jaxretro.Simulator):
    def __init__(self, unet, binding):
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)
        unet.eval(rngs=None)  # BatchNorm keeps its statistics, and Dropout gives up its random state
        self.unet, self.modulation = unet, jaxretro.Modulation(unet.width, parts=2)

    def encode(self, history):
        return None, self.binding.normalise(history.fields[-1])

    def advance(self, context, state, noise):  # the U-Net's own pass, with noise at its coarsest level
        scale, shift = self.modulation(self.embed_noise(noise))[:, :, None, None]
        fine = self.unet.fine(state)
        state = state + self.unet.up(fine, (1 + scale) * self.unet.down(fine) + shift)
        return state, state[:, None]


def main(out, steps=300):
    arrays = {"train": drifting_waves(64, seed=0), "test": drifting_waves(16, seed=1)}
    names = ["height"]  # in the order of the arrays' channels, which a dataset need not keep
    jaxretro.write_well(f"{out}/data", arrays, names=names, boundaries=["periodic", "periodic"])
    train, test = (jaxretro.open_data(f"{out}/data", split) for split in arrays)

    binding = jaxretro.standardising_binding(train, names=names)
    base = UNetSimulator(pretrained(binding.normalise(arrays["train"]), steps), binding)
    sim = jaxretro.retrofit(base, key=jax.random.key(0))
    sim = jaxretro.train(sim, train, {"steps": steps, "batch": 8, "backbone_rate": 1e-3, "noise_rate": 1e-2})
    jaxretro.save(sim, f"{out}/retrofitted")
    sim = jaxretro.load(f"{out}/retrofitted", like=base)
    return jaxretro.evaluate({"base": base, "retrofitted": sim}, test, climate=train)


if __name__ == "__main__":
    print(*main(sys.argv[1]).summary(), sep="\n")
