"""TRL's side of the fine-tuning benchmark, and the judge of both sides."""

import json
from pathlib import Path
from typing import Any

from tools.bench.sft import LEARNING_RATE, MODEL
from tools.bench.step_torch import keep_freed_memory


def trl_epoch(folder: str, out: str, settings: dict[str, Any]) -> dict[str, Any]:
    keep_freed_memory()
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        out,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        adam_beta2=0.95,
        weight_decay=0.01,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        **settings,
    )
    samples = Dataset.from_list(json.loads(Path(folder, "train.json").read_text()))
    steps = SFTTrainer(MODEL, config, train_dataset=samples).train().global_step
    return {"steps": steps, "model": f"{out}/checkpoint-{steps}"}


def held_out_loss(model: str, folder: str) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM

    network, total, count = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), 0.0, 0
    with torch.no_grad():
        for sample in json.loads(Path(folder, "held_out.json").read_text()):
            targets = sum(label >= 0 for label in sample["labels"])
            total += targets * network(**{name: torch.tensor([ids]) for name, ids in sample.items()}).loss.item()
            count += targets
    return {"loss": total / count}
