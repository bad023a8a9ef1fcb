"""Pre-training: next-token training on all of the text."""

import dataclasses
import os

from intern_jax.data.config import DEMO_TEXT
from intern_jax.data.pretraining import open_data
from intern_jax.training.config import TrainConfig
from intern_jax.training.run import run_training


def pretrain(config: TrainConfig, path: str | os.PathLike[str]) -> None:
    if config.sample_prompt is None and config.data.train == DEMO_TEXT and not config.init_from:
        config = dataclasses.replace(config, sample_prompt="def ")
    run_training(config, path, open_data)
