"""From a config and a work directory to a trained model: what pre-training and fine-tuning share."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from intern_jax.checkpoints.loading import open_model, refuse_larger_tokenizer, tokenizer_of
from intern_jax.checkpoints.workdir import Workdir
from intern_jax.data.demo import with_demo_text
from intern_jax.data.rows import Rows
from intern_jax.errors import UserError
from intern_jax.generation.engine import generate
from intern_jax.mesh.hosts import is_first_host
from intern_jax.mesh.process import prepare_process
from intern_jax.model.config import LoraConfig, ModelConfig
from intern_jax.model.internlm2 import InternLM2
from intern_jax.model.lora import with_trainable
from intern_jax.model.weights import Weights, initial_weights
from intern_jax.settings import updated
from intern_jax.text.control import CHAT_TOKENS
from intern_jax.text.tokenizer import Tokenizer
from intern_jax.training.blueprint import NEW_VOCABULARY, Blueprint, draw_phases, model_config
from intern_jax.training.claim import claimed, describe_run, resolved_config
from intern_jax.training.config import TrainConfig, phase_settings
from intern_jax.training.loop import Loop
from intern_jax.training.metrics import require_wandb
from intern_jax.training.optimizer import default_learning_rate
from intern_jax.training.phase import NextTokenPhase
from intern_jax.training.tokenizer_choice import existing_tokenizer, own_tokenizer

logger = logging.getLogger(__name__)

_FEW_STEPS = 10

# Takes the data's config and the tokenizer, and `vocab_size`, `seq_len` and `seed`.
type OpenRows = Callable[..., tuple[Rows, Rows | None]]


def run_training(config: TrainConfig, path: str | os.PathLike[str], open_rows: OpenRows) -> None:
    """Starts the run in `path`, or resumes it."""
    workdir = Workdir(path)
    prepare_process(shared_folder=workdir.path)
    if config.wandb_project:
        require_wandb()
    with claimed(workdir, config) as resumed:
        config, model, tokenizer = _settled(config, workdir, resumed)
        # Layouts are checked first, because preparing the data can take long.
        blueprints = draw_phases(config, model)
        if tokenizer is None and not config.init_from:
            tokenizer = own_tokenizer(config, model.vocab_size, workdir if resumed else None)
        rows = _rows(open_rows, blueprints, tokenizer)
        if not config.steps:
            steps = math.ceil(config.epochs * rows[0][0].epoch / config.batch_size)
            config = dataclasses.replace(config, steps=steps, epochs=1)
            if steps < _FEW_STEPS:
                logger.warning(
                    "The data makes only %d steps: for more, lower batch_size or seq_len, or raise epochs", steps
                )
        if len(blueprints) <= len(config.phases):
            logger.warning("Phases that start at step %d or later will not run", config.steps)
        identity = {"init_from": config.init_from, "tokenizer": tokenizer and tokenizer.fingerprint}
        parts = zip(phase_settings(config), blueprints, rows, strict=True)
        phases = [NextTokenPhase(*part, lambda: _first_weights(blueprints[0]), identity) for part in parts]
        loop = Loop(phases, config, resolved_config(config, model), workdir)

        def on_start() -> None:
            if is_first_host():
                describe_run(workdir, loop.resolved, tokenizer, is_new=loop.progress.step == 0)

        complete = loop.run(on_start)
        if is_first_host() and workdir.metrics.exists():
            from intern_jax.training.plot import plot_losses  # Matplotlib takes a second to import.

            plot_losses(workdir)
        logger.info("Checkpoints: %s. Loss plot: %s", loop.checkpoints.directory, workdir.plot)
    if complete and tokenizer and config.sample_prompt:
        _show_sample(blueprints[-1].model.with_weights(loop.state["weights"]), tokenizer, config.sample_prompt)


def _settled(
    config: TrainConfig, workdir: Workdir, resumed: dict[str, Any] | None
) -> tuple[TrainConfig, ModelConfig, Tokenizer | None]:
    """Fills in what depends on the starting model. A run that resumes does not open it: it may be gone by now."""
    pretrained = tokenizer = None
    if config.init_from:
        folder = str(Path(config.init_from).expanduser().resolve())
        if Path(folder).exists() or (resumed and resumed["init_from"] == folder):
            config = dataclasses.replace(config, init_from=folder)
        if resumed and resumed["init_from"] == config.init_from:
            pretrained = dataclasses.replace(updated(ModelConfig(), resumed["model"]), lora=LoraConfig())
            tokenizer = tokenizer_of(workdir.path, pretrained)
        else:
            pretrained = open_model(config.init_from).config
            tokenizer = tokenizer_of(config.init_from, pretrained)
    tokenizer = existing_tokenizer(config, tokenizer)

    model = model_config(config, pretrained)
    if not model.vocab_size:
        model = dataclasses.replace(model, vocab_size=tokenizer.vocab_size if tokenizer else NEW_VOCABULARY)
    if model.lora.rank and not pretrained:
        raise UserError("model.lora adapts a trained model: name one in init_from")
    if tokenizer:
        refuse_larger_tokenizer(tokenizer, config.tokenizer or config.init_from or "the token store", model)
    if model.lora.rank and model.lora.tokens is None and tokenizer:
        chat_tokens = {tokenizer.control_ids[name] for name in CHAT_TOKENS if name in tokenizer.control_ids}
        model = updated(model, {"lora": {"tokens": sorted({*chat_tokens, *tokenizer.stop_ids})}})
    if config.optimizer.learning_rate is None:
        config = updated(config, {"optimizer": {"learning_rate": default_learning_rate(model, bool(pretrained))}})
    return config, model, tokenizer


def _rows(
    open_rows: OpenRows, blueprints: list[Blueprint], tokenizer: Tokenizer | None
) -> list[tuple[Rows, Rows | None]]:
    opened: list[tuple[Rows, Rows | None]] = []
    for index, blueprint in enumerate(blueprints):
        config, vocab_size = blueprint.config, blueprint.model.config.vocab_size
        # Each phase has its own order, so one that keeps the data does not replay the start of the phase before.
        sizes = {"vocab_size": vocab_size, "seq_len": config.seq_len, "seed": config.seed + (index << 32)}
        train, validation = open_rows(with_demo_text(config.data), tokenizer, **sizes)
        opened.append((train, validation and validation.unseen_in([earlier for earlier, _ in opened])))
    return opened


def _first_weights(blueprint: Blueprint) -> Weights:
    config, model = blueprint.config, blueprint.model
    if not config.init_from:
        return initial_weights(model.config, model.mesh, config.seed)
    weights = open_model(config.init_from).weights(model.mesh, "float32")
    if model.config.lora.rank:
        return with_trainable(weights, initial_weights(model.config, model.mesh, config.seed))
    return weights


def _show_sample(model: InternLM2, tokenizer: Tokenizer, prompt: str) -> None:
    ids = [tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, *tokenizer.encode(prompt)]
    (reply,) = generate(model, [ids], max_new_tokens=80, temperature=0.7, top_p=1.0, tokenizer=tokenizer)
    logger.info("Sample:\n%s", tokenizer.decode(ids + reply))
