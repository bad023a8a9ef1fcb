"""Which whole conversations share a row."""

import bisect

import numpy as np
from jaxtyping import Int

_WINDOW = 1 << 15


def plan_rows(
    lengths: Int[np.ndarray, " items"], seq_len: int
) -> tuple[Int[np.ndarray, " items"], Int[np.ndarray, " rows_plus_1"]]:
    """Row `r` holds the items `order[bounds[r] : bounds[r + 1]]`. No length may pass `seq_len`."""
    # Shuffled, so that neighbours in a file are no likelier to share a row than any others.
    order = np.random.RandomState(0).permutation(len(lengths))
    counts = [np.zeros(1, np.int64)]
    for start in range(0, len(order), _WINDOW):
        window = order[start : start + _WINDOW]
        longest_first = window[np.argsort(-lengths[window], kind="stable")]
        rows = np.array(_best_fit(lengths[longest_first].tolist(), seq_len))
        window[:] = longest_first[np.argsort(rows, kind="stable")]
        counts.append(np.bincount(rows))
    return order, np.concatenate(counts).cumsum()


def _best_fit(lengths: list[int], seq_len: int) -> list[int]:
    """Puts each item, from the longest down, in the fullest row that has room, and returns each one's row."""
    rows, row_count = [], 0
    open_rows: list[int] = []  # room * _WINDOW + row, in order
    for length in lengths:
        at = bisect.bisect_left(open_rows, length * _WINDOW)
        if at < len(open_rows):
            room, row = divmod(open_rows.pop(at), _WINDOW)
        else:
            room, row, row_count = seq_len, row_count, row_count + 1
        rows.append(row)
        if room - length >= lengths[-1]:
            bisect.insort(open_rows, (room - length) * _WINDOW + row)
    return rows
