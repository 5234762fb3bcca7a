"""How the large programs are compiled, and where they are kept."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import platformdirs

from jaxretro._util.devices import ABSENT

#: Products go to cuBLAS. XLA would otherwise first compile and time dozens of its own kernels for each shape.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class JitWithOptions:
    """JAX refuses options under any transformation, so there it goes without."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        self._inner, self._outer = (
            jax.jit(function, **settings),
            jax.jit(function, compiler_options=OPTIONS, **settings),
        )
        self.trace = self._outer.trace

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._inner if is_traced(arguments, keywords) else self._outer)(*arguments, **keywords)


def is_traced(*arguments: Any) -> bool:
    # Under `jit` even a new array is traced, whatever the arguments are.
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((jax.lax.iota(int, 1), arguments)))


def compile_traced(traced: jax.stages.Traced) -> jax.stages.Compiled:
    if ABSENT.value is None:
        return traced.lower().compile()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error .* persistent compilation cache")  # it takes only what can be loaded
        return traced.lower(lowering_platforms=("cuda",)).compile({"xla_gpu_autotune_level": 0})


def cache_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given a place already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("jaxretro") / "xla"))
