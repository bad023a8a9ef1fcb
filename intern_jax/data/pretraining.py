"""Rows for pre-training and its validation."""

import hashlib
import logging
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from intern_jax.data.batch import Batch
from intern_jax.data.config import DataConfig
from intern_jax.data.order import Mixture, mixed_order
from intern_jax.data.packing import pack
from intern_jax.data.sources import Sources, find_sources, open_stores, refuse_leaks, without_validation_files
from intern_jax.data.store import Store
from intern_jax.data.stream import Span, Stream
from intern_jax.errors import UserError
from intern_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_HOLD_OUT = 0.1  # Much beyond it, held-out passages that move to documents' ends could overlap.


class Rows:
    """Streams cut into rows, shuffled and mixed. Indices go on without end; `len` is the rows of one pass over all."""

    def __init__(
        self,
        streams: dict[str, Stream],
        *,
        seq_len: int,
        seed: int,
        identity: dict[str, Any],
        shares: list[int] | None = None,
    ) -> None:
        self.names = tuple(streams)
        self.identity = identity
        self._streams, self._seq_len = list(streams.values()), seq_len
        self._sizes = [-(-len(stream) // seq_len) for stream in self._streams]
        self._mixture = Mixture(shares or self._sizes)
        self._order = mixed_order(self._mixture, self._sizes, [f"{seed}/{name}" for name in self.names])

    def __len__(self) -> int:
        return sum(self._sizes)

    def take(self, indices: np.ndarray) -> Batch:
        """A batch whose leading axes are those of `indices`. A negative index gives a row of padding."""
        indices = np.asarray(indices)
        ids = np.zeros((indices.size, self._seq_len + 1), np.int32)
        is_last = np.zeros(ids.shape, bool)
        counts, sources = np.zeros((2, indices.size), np.int32)
        for at, index in enumerate(indices.ravel().tolist()):
            if index >= 0:
                source, row = self._order[index]
                sources[at] = source
                counts[at] = self._streams[source].read(row * self._seq_len, ids[at], is_last[at])
        return Batch(*(array.reshape(*indices.shape, self._seq_len) for array in pack(ids, is_last, counts, sources)))

    def passes(self, rows_consumed: int) -> dict[str, float]:
        counts = self._mixture.counts(int(rows_consumed))
        return {name: count / max(size, 1) for name, count, size in zip(self.names, counts, self._sizes, strict=True)}


def open_data(
    config: DataConfig, tokenizer: Tokenizer | None, *, vocab_size: int, seq_len: int, seed: int
) -> tuple[Rows, Rows | None]:
    """The training rows, and the validation rows if there are any."""
    if not 0 <= config.hold_out <= _MAX_HOLD_OUT:
        raise UserError(f"data.hold_out is {config.hold_out}: use a share from 0 to {_MAX_HOLD_OUT}")
    train_files, validation_files = find_sources(config.train), find_sources(config.validation)
    if not train_files:
        raise UserError("data.train is empty: name a token store, or files of text")
    train_files = without_validation_files(train_files, validation_files)
    refuse_leaks(train_files)
    shares = _shares(config.weights, list(train_files))

    def open_sources(sources: Sources) -> dict[str, list[Store]]:
        return {
            name: open_stores(files, tokenizer, vocab_size=vocab_size, text_field=config.text_field)
            for name, files in sources.items()
        }

    train_stores, validation_stores = open_sources(train_files), open_sources(validation_files)
    _refuse_mixed_tokenizers(
        [store for stores in [*train_stores.values(), *validation_stores.values()] for store in stores]
    )
    train = {name: _whole(stores) for name, stores in train_stores.items()}
    validation = {name: _whole(stores) for name, stores in validation_stores.items()}
    hold_out = 0.0 if validation else config.hold_out
    if hold_out:
        for name in train:
            train[name], validation[name] = train[name].hold_out(hold_out)
    for purpose, streams in (("training", train), ("validation", validation)):
        log.info("Tokens for %s: %s", purpose, ", ".join(f"{name} {len(s):,}" for name, s in streams.items()) or "none")

    identity = {
        "sources": _hashes(train_stores),
        "weights": {name: share / sum(shares) for name, share in zip(train, shares, strict=True)} if shares else {},
        "hold_out": hold_out,
    }
    train_rows = Rows(train, seq_len=seq_len, seed=seed, identity=identity, shares=shares)
    if not any(validation.values()):
        return train_rows, None
    # The seed is fixed, so that runs with other seeds validate on the same prefix.
    identity = {"sources": _hashes(validation_stores or train_stores), "weights": {}, "hold_out": hold_out}
    return train_rows, Rows(validation, seq_len=seq_len, seed=0, identity=identity)


def _whole(stores: list[Store]) -> Stream:
    return Stream(Span(store, 0, store.token_count) for store in stores)


def _hashes(sources: dict[str, list[Store]]) -> dict[str, str]:
    return {
        name: hashlib.sha256("".join(store.sha256 for store in stores).encode()).hexdigest()
        for name, stores in sources.items()
    }


def _shares(weights: Mapping[str, float], names: list[str]) -> list[int] | None:
    """Whole numbers in the ratio of the weights, so that 0.1 and 0.3 mix exactly as 1 and 3 do."""
    weights = dict(weights.items())
    if not weights:
        return None
    if set(weights) != set(names):
        raise UserError(f"data.weights names {sorted(weights)}, but the sources are {names}: give each one a weight")
    values = [weights[name] for name in names]
    if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in values) or not any(values):
        raise UserError(f"data.weights is {weights}: use numbers from 0 up, at least one of them above 0")
    fractions = [Fraction(str(value)) for value in values]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def _refuse_mixed_tokenizers(stores: list[Store]) -> None:
    folders = list({store.tokenizer: store.folder for store in stores if store.tokenizer}.values())
    if len(folders) > 1:
        raise UserError(f"{folders[0]} and {folders[1]} were made by different tokenizers: tokenize both with one")
