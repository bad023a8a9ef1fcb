"""Tile sizes and pipeline depths. Each candidate fits an H100's registers and shared memory at both head sizes."""

from dataclasses import dataclass

CONSUMERS = 2  # Warpgroups that compute; one more only copies.
CONSUMER_ROWS = 64  # The height of one wgmma.
TILE = CONSUMERS * CONSUMER_ROWS  # The queries, or keys, whose results one thread block owns.


@dataclass(frozen=True)
class ForwardTiles:
    keys: int = 128  # Keys a step.
    stages: int = 2  # Steps that shared memory holds.
    take_turns: bool = True  # One consumer's softmax is made to run under the other's products.


@dataclass(frozen=True)
class BackwardTiles:
    keys: int = 128  # Keys a step, for the queries' gradient.
    key_stages: int = 2
    queries: int = 64  # Queries a step, for the keys' and values' gradients.
    query_stages: int = 4


FORWARD_CANDIDATES = [
    ForwardTiles(),
    ForwardTiles(take_turns=False),
    ForwardTiles(keys=64, stages=2),
    ForwardTiles(keys=64, stages=3),
    ForwardTiles(keys=64, stages=4),
    ForwardTiles(keys=64, stages=4, take_turns=False),
]

BACKWARD_CANDIDATES = [
    BackwardTiles(),
    BackwardTiles(query_stages=2),
    BackwardTiles(query_stages=3),
    BackwardTiles(keys=64, key_stages=2),
    BackwardTiles(keys=64, key_stages=3),
    BackwardTiles(keys=64, key_stages=4),
]
