"""Pre-training, from a config and a work directory to a trained model."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from intern_jax.checkpoints.loading import StoredModel, open_model, refuse_larger_tokenizer, tokenizer_of
from intern_jax.checkpoints.saved import complete_steps
from intern_jax.checkpoints.workdir import Workdir
from intern_jax.data.config import DataConfig
from intern_jax.data.demo import demo_texts
from intern_jax.data.pretraining import open_data
from intern_jax.data.sources import find_sources
from intern_jax.data.store import is_store, is_tokenized
from intern_jax.data.tokenizing import read_texts
from intern_jax.errors import UserError
from intern_jax.files.atomic import atomic_file, atomic_folder
from intern_jax.files.cache import cache_folder
from intern_jax.generation.engine import generate
from intern_jax.mesh.hosts import is_first_host, on_first_host
from intern_jax.mesh.process import prepare_process
from intern_jax.model.config import ModelConfig
from intern_jax.model.weights import Weights, initial_weights
from intern_jax.text.tokenizer import Tokenizer, load_tokenizer
from intern_jax.text.tokenizer_training import train_tokenizer
from intern_jax.training.blueprint import NEW_VOCABULARY, Blueprint, draw_phases, model_config
from intern_jax.training.config import DEMO_TEXT, PhaseSettings, TrainConfig
from intern_jax.training.loop import Loop
from intern_jax.training.metrics import require_wandb
from intern_jax.training.optimizer import default_learning_rate
from intern_jax.training.phase import NextTokenPhase

logger = logging.getLogger(__name__)


def pretrain(config: TrainConfig, path: str | os.PathLike[str]) -> None:
    """Starts the run in `path`, or resumes it."""
    prepare_process()
    if config.wandb_project:
        require_wandb()
    workdir = Workdir(path)
    with _claimed(workdir, config):
        pretrained = open_model(config.init_from) if config.init_from else None
        tokenizer = _existing_tokenizer(config, pretrained)
        model = _model(config, pretrained, tokenizer)
        if config.optimizer.learning_rate is None:
            rate = default_learning_rate(model.width, pretrained is not None)
            config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, learning_rate=rate))
        # Layouts are checked first, because preparing the data can take long.
        blueprints = draw_phases(config, model)
        if tokenizer is None and pretrained is None:
            tokenizer = _own_tokenizer(config, model.vocab_size, workdir)
        phases = [_phase(index, *drawn, pretrained, tokenizer) for index, drawn in enumerate(blueprints)]

        loop = Loop(phases, config, _resolved(config, model), workdir)
        complete = loop.run(on_start=lambda: _describe_run(loop, tokenizer))
        if is_first_host() and workdir.metrics.exists():
            from intern_jax.training.plot import plot_losses  # Matplotlib takes a second to import.

            plot_losses(workdir)
        logger.info("Checkpoints: %s. Loss plot: %s", loop.checkpoints.directory, workdir.plot)

    is_demo = config.data.train == DEMO_TEXT and not config.init_from
    prompt = "def " if config.sample_prompt is None and is_demo else config.sample_prompt
    if complete and prompt and tokenizer:
        trained = blueprints[-1][1].model.with_weights(loop.state["weights"])
        ids = [tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, *tokenizer.encode(prompt)]
        (reply,) = generate(trained, [ids], max_new_tokens=80, temperature=0.7, top_p=1.0, tokenizer=tokenizer)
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


def _existing_tokenizer(config: TrainConfig, pretrained: StoredModel | None) -> Tokenizer | None:
    """The one named, or else the model's, or else the token store's."""
    models = tokenizer_of(config.init_from, pretrained.config) if pretrained else None
    if config.tokenizer:
        named = load_tokenizer(config.tokenizer)
        if models and models.fingerprint != named.fingerprint:
            raise UserError(f"{config.tokenizer} is not the tokenizer of {config.init_from}: leave `tokenizer` empty")
        return named
    if models or config.data.train == DEMO_TEXT:
        return models
    stores = [file for files in find_sources(config.data.train).values() for file in files if is_store(file)]
    return load_tokenizer(Path(stores[0].name).parent) if stores else None


def _model(config: TrainConfig, pretrained: StoredModel | None, tokenizer: Tokenizer | None) -> ModelConfig:
    model = model_config(config, pretrained.config if pretrained else None)
    if not model.vocab_size:
        model = dataclasses.replace(model, vocab_size=tokenizer.vocab_size if tokenizer else NEW_VOCABULARY)
    if tokenizer:
        refuse_larger_tokenizer(tokenizer, config.tokenizer or config.data.train, model)
    return model


def _own_tokenizer(config: TrainConfig, vocab_size: int, workdir: Workdir) -> Tokenizer | None:
    """Trained on the data's text, or kept from when the run began. None if the data is all tokens."""
    data = _with_demo_text(config.data)
    files = [file for files in find_sources(data.train).values() for file in files]
    if tokenized := [file for file in files if is_tokenized(file)]:
        if not config.model.get("vocab_size"):
            raise UserError(
                f"{tokenized[0].name} does not say what its tokens are: set `tokenizer` or model.vocab_size"
            )
        return None
    if not files:
        return None
    if workdir.tokenizer.exists() and complete_steps(workdir.checkpoints(config.checkpoint.directory)):
        return load_tokenizer(workdir.tokenizer)
    logger.info("Training a tokenizer of %d tokens on the data", vocab_size)
    return train_tokenizer((text for _, text in read_texts(files, data.text_field)), vocab_size)


def _phase(
    index: int,
    settings: PhaseSettings,
    blueprint: Blueprint,
    pretrained: StoredModel | None,
    tokenizer: Tokenizer | None,
) -> NextTokenPhase:
    config, model = settings.config, blueprint.model

    def weights() -> Weights:
        if pretrained:
            return pretrained.weights(model.mesh, "float32")
        return initial_weights(model.config, model.mesh, config.seed)

    # Each phase has its own order, so one that keeps the data does not replay the start of the phase before.
    seed = config.seed + (index << 32)
    data = _with_demo_text(config.data)
    rows = open_data(data, tokenizer, vocab_size=model.config.vocab_size, seq_len=config.seq_len, seed=seed)
    origin = str(Path(config.init_from).resolve()) if config.init_from and Path(config.init_from).exists() else None
    identity = {"init_from": origin or config.init_from, "tokenizer": tokenizer and tokenizer.fingerprint}
    return NextTokenPhase(settings, blueprint, rows, weights, identity)


def _with_demo_text(data: DataConfig) -> DataConfig:
    if data.train != DEMO_TEXT:
        return data
    lines = "".join(json.dumps({data.text_field: text}) + "\n" for text in demo_texts()).encode()
    path = cache_folder() / "demo" / f"python-{hashlib.sha256(lines).hexdigest()[:12]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with atomic_file(path) as file:
                file.write_bytes(lines)
    return dataclasses.replace(data, train=[str(path)])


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
