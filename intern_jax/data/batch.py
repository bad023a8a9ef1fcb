"""What a training step reads."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """Rows of packed documents: NumPy or JAX arrays of shape [..., length], all int32 but the float32 weights."""

    tokens: Any
    targets: Any
    positions: Any  # restart at 0 with each document and each row
    visible_until: Any  # query i sees key j when j <= i < visible_until[j]
    loss_weights: Any  # 0 where there is no target
    sources: Any  # the index of each token's source
