"""JAX's persistent compilation cache."""

import jax
import platformdirs


def cache_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given a place already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("jaxretro") / "xla"))
