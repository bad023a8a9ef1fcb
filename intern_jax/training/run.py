"""From a config and a work directory to a trained model: what pre-training and fine-tuning share."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from intern_jax.checkpoints.loading import StoredModel, open_model, refuse_larger_tokenizer
from intern_jax.checkpoints.saved import complete_steps
from intern_jax.checkpoints.workdir import Workdir
from intern_jax.data.demo import with_demo_text
from intern_jax.data.rows import Rows
from intern_jax.errors import UserError
from intern_jax.files.atomic import atomic_folder
from intern_jax.generation.engine import generate
from intern_jax.mesh.hosts import is_first_host, on_first_host
from intern_jax.mesh.process import prepare_process
from intern_jax.model.config import ModelConfig
from intern_jax.model.internlm2 import InternLM2
from intern_jax.model.lora import with_trainable
from intern_jax.model.weights import Weights, initial_weights
from intern_jax.text.tokenizer import Tokenizer
from intern_jax.training.blueprint import NEW_VOCABULARY, Blueprint, draw_phases, model_config
from intern_jax.training.config import TrainConfig, phase_settings
from intern_jax.training.loop import Loop
from intern_jax.training.metrics import require_wandb
from intern_jax.training.optimizer import default_learning_rate
from intern_jax.training.phase import NextTokenPhase
from intern_jax.training.tokenizer_choice import existing_tokenizer, own_tokenizer

logger = logging.getLogger(__name__)


# Takes the data's config and the tokenizer, and `vocab_size`, `seq_len` and `seed`.
type OpenRows = Callable[..., tuple[Rows, Rows | None]]


def run_training(config: TrainConfig, path: str | os.PathLike[str], open_rows: OpenRows) -> None:
    """Starts the run in `path`, or resumes it."""
    prepare_process()
    if config.wandb_project:
        require_wandb()
    workdir = Workdir(path)
    with _claimed(workdir, config):
        pretrained = open_model(config.init_from) if config.init_from else None
        tokenizer = existing_tokenizer(config, pretrained)
        model = _model(config, pretrained, tokenizer)
        if config.optimizer.learning_rate is None:
            rate = default_learning_rate(model, pretrained is not None)
            config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, learning_rate=rate))
        # Layouts are checked first, because preparing the data can take long.
        blueprints = [blueprint for _, blueprint in draw_phases(config, model)]
        if tokenizer is None and pretrained is None:
            tokenizer = own_tokenizer(config, model.vocab_size, workdir)
        rows = [_rows(open_rows, index, blueprint, tokenizer) for index, blueprint in enumerate(blueprints)]
        if not config.steps:
            steps = math.ceil(config.epochs * len(rows[0][0]) / config.batch_size)
            config = dataclasses.replace(config, steps=steps, epochs=1)
        identity = {"init_from": _origin(config.init_from), "tokenizer": tokenizer and tokenizer.fingerprint}
        weights = functools.partial(_first_weights, blueprints[0], pretrained)
        parts = zip(phase_settings(config), blueprints, rows, strict=True)
        phases = [NextTokenPhase(*part, weights, identity) for part in parts]

        loop = Loop(phases, config, _resolved(config, model), workdir)
        complete = loop.run(on_start=lambda: _describe_run(loop, tokenizer))
        if is_first_host() and workdir.metrics.exists():
            from intern_jax.training.plot import plot_losses  # Matplotlib takes a second to import.

            plot_losses(workdir)
        logger.info("Checkpoints: %s. Loss plot: %s", loop.checkpoints.directory, workdir.plot)
    if complete and tokenizer and config.sample_prompt:
        _show_sample(blueprints[-1].model.with_weights(loop.state["weights"]), tokenizer, config.sample_prompt)


def _show_sample(model: InternLM2, tokenizer: Tokenizer, prompt: str) -> None:
    ids = [tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, *tokenizer.encode(prompt)]
    (reply,) = generate(model, [ids], max_new_tokens=80, temperature=0.7, top_p=1.0, tokenizer=tokenizer)
    logger.info("Sample:\n%s", tokenizer.decode(ids + reply))


@contextlib.contextmanager
def _claimed(workdir: Workdir, config: TrainConfig) -> Iterator[None]:
    """The lock is the kernel's, so it ends with the process that holds it, however that ends."""
    lock = filelock.FileLock(workdir.lock, blocking=False)

    def claim() -> None:
        if "://" in os.fspath(workdir.given):
            raise UserError(f"--workdir is {workdir.given}: name a folder; checkpoint.directory takes a gs:// URL")
        try:
            workdir.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another run is using {workdir.path}: stop it, or name another --workdir") from None
        except OSError as error:
            raise UserError(f"{workdir.path} cannot be a work directory ({error.strerror}): name another") from None
        workdir.refuse_foreign_files()
        before = workdir.config()
        was = before["checkpoint"]["directory"] if before else ""
        if was != _checkpoint_setting(config) and complete_steps(workdir.checkpoints(was)):
            raise UserError(f"the run in {workdir.path} has checkpoint.directory={was!r}: keep it, or move them")
        lost = workdir.metrics.exists() and not workdir.checkpoints(was).exists()
        if lost and not complete_steps(workdir.checkpoints(config.checkpoint.directory)):
            raise UserError(f"{workdir.checkpoints(was)} is gone: bring it back, or start afresh in a new --workdir")

    try:
        on_first_host(claim)
        yield
    finally:
        lock.release()


def _model(config: TrainConfig, pretrained: StoredModel | None, tokenizer: Tokenizer | None) -> ModelConfig:
    model = model_config(config, pretrained.config if pretrained else None)
    if not model.vocab_size:
        model = dataclasses.replace(model, vocab_size=tokenizer.vocab_size if tokenizer else NEW_VOCABULARY)
    if model.lora.rank and not pretrained:
        raise UserError("model.lora adapts a trained model: name one in init_from")
    if tokenizer:
        refuse_larger_tokenizer(tokenizer, config.tokenizer or str(config.data.train), model)
    return model


def _rows(
    open_rows: OpenRows, index: int, blueprint: Blueprint, tokenizer: Tokenizer | None
) -> tuple[Rows, Rows | None]:
    config, vocab_size = blueprint.config, blueprint.model.config.vocab_size
    # Each phase has its own order, so one that keeps the data does not replay the start of the phase before.
    seed = config.seed + (index << 32)
    return open_rows(with_demo_text(config.data), tokenizer, vocab_size=vocab_size, seq_len=config.seq_len, seed=seed)


def _first_weights(blueprint: Blueprint, pretrained: StoredModel | None) -> Weights:
    model = blueprint.model
    if pretrained and not model.config.lora.rank:
        return pretrained.weights(model.mesh, "float32")
    fresh = initial_weights(model.config, model.mesh, blueprint.config.seed)
    return with_trainable(pretrained.weights(model.mesh, "float32"), fresh) if pretrained else fresh


def _origin(model: str) -> str:
    return str(Path(model).resolve()) if model and Path(model).exists() else model


def _checkpoint_setting(config: TrainConfig) -> str:
    """Absolute, so that the run opens from any folder."""
    directory = config.checkpoint.directory
    return directory and str(Workdir("").checkpoints(directory))


def _resolved(config: TrainConfig, model: ModelConfig) -> dict[str, Any]:
    resolved = dataclasses.asdict(config) | {"model": dataclasses.asdict(model)}
    resolved["checkpoint"]["directory"] = _checkpoint_setting(config)
    del resolved["recovery"]["webhook"]  # Whoever has the URL can post to it.
    return resolved


def _describe_run(loop: Loop, tokenizer: Tokenizer | None) -> None:
    if not is_first_host():
        return
    loop.workdir.write_config(loop.resolved)
    if loop.progress.step == 0:
        shutil.rmtree(loop.workdir.tokenizer, ignore_errors=True)
    if tokenizer and not loop.workdir.tokenizer.exists():
        with atomic_folder(loop.workdir.tokenizer) as folder:
            tokenizer.save(folder)
