"""Supervised fine-tuning: next-token training on what the assistant says."""

import os

from intern_jax.checkpoints.loading import open_model
from intern_jax.data.chats import open_chats
from intern_jax.data.preview import preview
from intern_jax.errors import UserError
from intern_jax.text.tokenizer import Tokenizer
from intern_jax.training.config import TrainConfig
from intern_jax.training.run import run_training
from intern_jax.training.tokenizer_choice import existing_tokenizer


def fine_tune(config: TrainConfig, path: str | os.PathLike[str]) -> None:
    _tokenizer(config)
    run_training(config, path, open_chats)


def preview_samples(config: TrainConfig, count: int, colour: bool) -> str:
    tokenizer = _tokenizer(config)
    rows, _ = open_chats(
        config.data, tokenizer, vocab_size=tokenizer.vocab_size, seq_len=config.seq_len, seed=config.seed
    )
    return preview(rows, tokenizer, count, colour)


def _tokenizer(config: TrainConfig) -> Tokenizer:
    if not config.init_from and not config.tokenizer:
        raise UserError("init_from is empty: name the model to fine-tune, as in --config.init_from=runs/demo")
    tokenizer = existing_tokenizer(config, open_model(config.init_from) if config.init_from else None)
    if tokenizer is None:
        raise UserError(f"{config.init_from} has no tokenizer: name one in `tokenizer`")
    return tokenizer
