"""Supervised fine-tuning: next-token training on what the assistant says."""

import os

from intern_jax.checkpoints.loading import open_model, tokenizer_of
from intern_jax.data.chats import open_chats
from intern_jax.data.preview import preview
from intern_jax.errors import UserError
from intern_jax.text.tokenizer import Tokenizer
from intern_jax.training.config import TrainConfig
from intern_jax.training.run import run_training
from intern_jax.training.tokenizer_choice import existing_tokenizer


def fine_tune(config: TrainConfig, path: str | os.PathLike[str]) -> None:
    _require_model(config)
    run_training(config, path, lambda data, tokenizer, **sizes: open_chats(data, _required(config, tokenizer), **sizes))


def preview_samples(config: TrainConfig, count: int, colour: bool) -> str:
    _require_model(config)
    models = tokenizer_of(config.init_from, open_model(config.init_from).config) if config.init_from else None
    tokenizer = _required(config, existing_tokenizer(config, models))
    sizes = {"vocab_size": tokenizer.vocab_size, "seq_len": config.seq_len, "seed": config.seed}
    return preview(open_chats(config.data, tokenizer, **sizes)[0], tokenizer, count, colour)


def _require_model(config: TrainConfig) -> None:
    if not config.init_from and not config.tokenizer:
        raise UserError("init_from is empty: name the model to fine-tune, as in --config.init_from=runs/demo")
    if not config.data.train:
        raise UserError("data.train is empty: name the conversations, as in --config.data.train=chats.jsonl")


def _required(config: TrainConfig, tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise UserError(f"{config.init_from} has no tokenizer: name one in `tokenizer`")
    return tokenizer
