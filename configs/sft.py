"""Fine-tuning of InternLM2-7B as in the report: one epoch of AdamW from a rate of 4e-5.

The batch, the warm-up and the weight decay are those of XTuner's recipe. The mesh is ours, for 8 H100s or more.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "init_from": "internlm/internlm2-base-7b",
            "seq_len": 32_768,
            "batch_size": 64,
            "epochs": 1,
            "optimizer": {"learning_rate": 4e-5, "warmup_fraction": 0.025, "weight_decay": 0.01},
            "mesh": {"zero": 3},
            "remat": "projections",
        }
    )
