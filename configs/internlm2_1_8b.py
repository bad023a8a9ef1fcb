"""InternLM2-1.8B, pre-trained in the report's three phases."""

from ml_collections import ConfigDict

from intern_jax.training.recipe import three_phases


def get_config() -> ConfigDict:
    return three_phases(
        {"layers": 24, "width": 2048, "heads": 16, "kv_heads": 8, "mlp_width": 8192, "normalize_head": True},
        batch_tokens=4 * 2**20,
        total_tokens=2.0e12,  # ours, within the report's range of 2.0T to 2.6T
        # What `plan --search` finds for one H100. They fit on more too.
        short={"scan_layers": False, "micro_batch_tokens": 16_384},
        long={"remat": "mlp", "scan_layers": True},  # unrolled, it does not fit on JAX 0.11.2
    )
