import numpy as np
import pytest
from jax import numpy as jnp

from intern_jax.model.config import RopeConfig
from intern_jax.model.rope import rotate, rotation


def turned(x, position, base):
    """In float64, as complex numbers."""
    result = (x[:64] + 1j * x[64:]) * np.exp(1j * position * base ** (-np.arange(64) / 64))
    return np.concatenate([result.real, result.imag])


@pytest.mark.parametrize(
    ("config", "position", "length", "true_position", "true_base"),
    [
        (RopeConfig(), 32_767, 32_768, 32_767, 1e6),
        (RopeConfig(), 199_999, 200_000, 199_999, 1e6),
        (RopeConfig(scaling="linear", factor=4), 1001, 2000, 250.25, 1e6),
        (RopeConfig(scaling="dynamic", factor=2), 30_000, 32_768, 30_000, 1e6),
        (RopeConfig(scaling="dynamic", factor=2), 5000, 65_536, 5000, 3_052_773.67),
        (RopeConfig(scaling="dynamic", factor=2), 199_999, 200_000, 199_999, 11_645_259.31),
    ],
)
def test_rotation_agrees_with_float64(config, position, length, true_position, true_base):
    x = np.resize([1.0, -0.5, 0.25], 128)
    angles = rotation(config, 128, jnp.array([[position]]), jnp.array([[length]]))
    result = rotate(jnp.asarray(x, jnp.bfloat16).reshape(1, 1, 1, 128), angles).astype(np.float32).ravel()
    # Rounding the result to bfloat16, and the angle to float32. An angle in bfloat16 would be off by whole turns.
    np.testing.assert_allclose(result, turned(x, true_position, true_base), atol=5e-3 + 2e-7 * position)
