"""InternLM2-20B, pre-trained in the report's three phases."""

from ml_collections import ConfigDict

from intern_jax.training.recipe import three_phases


def get_config() -> ConfigDict:
    return three_phases(
        {"layers": 48, "width": 6144, "heads": 48, "kv_heads": 8, "mlp_width": 16_384},
        batch_tokens=5 * 2**20,
        total_tokens=2.6e12,  # ours, within the report's range of 2.0T to 2.6T
        # What `plan --search` finds for 64 H100s.
        short={"mesh": {"zero": 3}, "micro_batch_tokens": 8192},
        long={"mesh": {"sequence": 4, "ring": 4}},
    )
