"""InternLM2-7B, pre-trained in the report's three phases."""

from ml_collections import ConfigDict

from intern_jax.training.recipe import three_phases


def get_config() -> ConfigDict:
    return three_phases(
        {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "mlp_width": 14_336},
        batch_tokens=4 * 2**20,
        total_tokens=2.3e12,  # ours, within the report's range of 2.0T to 2.6T
        # What `plan --search` finds for 8 H100s. They fit on more too.
        short={"mesh": {"zero": 2}, "micro_batch_tokens": 8192},
        long={"mesh": {"sequence": 4, "ring": 4}},
    )
