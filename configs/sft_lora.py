"""LoRA fine-tuning of InternLM2-1.8B on one 16 GB GPU, even one without bfloat16. All values are ours."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "init_from": "internlm/internlm2-1_8b",
            "model": {"lora": {"rank": 16}},
            "seq_len": 2048,
            "batch_size": 4,
            "micro_batch_tokens": 2048,
            "remat": "mlp",
            # Each checkpoint holds the frozen weights too, and Colab's disk is small.
            "checkpoint": {"keep": 1},
        }
    )
