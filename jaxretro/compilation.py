"""How the large programs are compiled, and where they are kept."""

from collections.abc import Callable
from typing import Any

import jax
import platformdirs

#: Products go to cuBLAS. XLA would otherwise first compile and time dozens of its own kernels for each shape.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def jit_with_options(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """JAX refuses options under any transformation, so there it goes without."""
    inner, outer = jax.jit(function, **settings), jax.jit(function, compiler_options=OPTIONS, **settings)

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Under `jit` even a new array is traced, whatever the arguments are.
        arrays = jax.tree.leaves((jax.lax.iota(int, 1), arguments, keywords))
        return (inner if any(isinstance(x, jax.core.Tracer) for x in arrays) else outer)(*arguments, **keywords)

    return call


def cache_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given a place already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("jaxretro") / "xla"))
