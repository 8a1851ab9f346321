"""Everything runs in float64."""

import jax


def require_float64() -> None:
    """Refuse to go on if something has turned JAX's x64 mode off since the import."""
    if not jax.config.read("jax_enable_x64"):
        raise ValueError(
            "jaxrob needs float64, but JAX's x64 mode is off. "
            'Turn it back on with jax.config.update("jax_enable_x64", True).'
        )
