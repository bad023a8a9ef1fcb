"""Runs of tokens to rows of packed documents."""

import numpy as np
from jaxtyping import Bool, Int

from intern_jax.data.batch import Batch


def pack(
    ids: Int[np.ndarray, "rows length_plus_1"],
    is_last: Bool[np.ndarray, "rows length_plus_1"],
    is_target: Bool[np.ndarray, "rows length_plus_1"],
    counts: Int[np.ndarray, " rows"],
    sources: Int[np.ndarray, " rows"],
) -> Batch:
    """Row `r` has `counts[r]` tokens, then zeros. The extra column holds the target of a token at the row's cut."""
    rows, length = len(ids), ids.shape[1] - 1
    # Each padding token is a document of its own.
    is_last = is_last[:, :-1] | (np.arange(length) >= counts[:, None])
    has_target = ~is_last & is_target[:, 1:]

    is_last[:, -1] = True
    ends = np.flatnonzero(is_last) + 1
    lengths = np.diff(ends, prepend=0)
    visible_until = ((ends - 1) % length + 1).astype(np.int32)
    starts = (visible_until - lengths).astype(np.int32)
    return Batch(
        tokens=ids[:, :-1].copy(),
        targets=ids[:, 1:] * has_target,
        positions=np.arange(length, dtype=np.int32) - starts.repeat(lengths).reshape(rows, length),
        visible_until=visible_until.repeat(lengths).reshape(rows, length),
        loss_weights=has_target.astype(np.float32),
        sources=sources.astype(np.int32).repeat(length).reshape(rows, length),
    )
