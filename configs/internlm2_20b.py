"""InternLM2-20B, pre-trained in the report's three phases."""

from ml_collections import ConfigDict

from intern_jax.training.recipe import three_phases


def get_config() -> ConfigDict:
    return three_phases(
        {"layers": 48, "width": 6144, "heads": 48, "kv_heads": 8, "mlp_width": 16_384},
        batch_tokens=5 * 2**20,
        total_tokens=2.6e12,  # ours, within the report's range of 2.0T to 2.6T
        short={"mesh": {"zero": 3}},
        long={"mesh": {"tensor": 4}},
    )
