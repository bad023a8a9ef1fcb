"""From logits to the next token: temperature, then top-k, then top-p. Nothing is sorted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key

from intern_jax.errors import UserError
from intern_jax.text.tokenizer import Tokenizer

_COLDEST = 1e-6  # Any lower temperature is greedy, as dividing by it could overflow.
_BLOCK = 256


class Filter(NamedTuple):
    """Numbers that may be traced, so that no value of them costs a compilation."""

    temperature: Any
    top_k: Any
    top_p: Any
    vocab_size: Any  # The output matrix may have more rows than the tokenizer has tokens.


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 1024
    temperature: float = 0.8  # 0: greedy
    top_p: float = 0.8
    top_k: int = 0  # 0: no limit
    seed: int = 0
    stop_ids: Sequence[int] | None = None  # None: the model's own
    stop_strings: Sequence[str] = ()
    tokenizer: Tokenizer | None = None  # for stop strings, and for a model that was not loaded with one

    def __post_init__(self) -> None:
        for name, least in (("max_new_tokens", 1), ("top_k", 0), ("seed", 0)):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise UserError(f"{name} is {value!r}: use a whole number, {least} or more")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature is {self.temperature!r}: use a positive number, or 0 for greedy decoding")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UserError(f"top_p is {self.top_p!r}: use a number above 0, up to 1, which keeps every token")
        if isinstance(self.stop_strings, str) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise UserError(f"stop_strings is {self.stop_strings!r}: give a list of strings, none of them empty")
        if self.stop_strings and self.tokenizer is None:
            raise UserError("stop_strings are looked for in decoded text: pass the tokenizer too")

    def filter(self, vocab_size: int) -> Filter:
        top_k = np.int32(min(self.top_k, vocab_size))
        return Filter(np.float32(self.temperature), top_k, np.float32(self.top_p), np.int32(vocab_size))


def log_probabilities(
    logits: Float[ArrayLike, "rows vocabulary"], tokens: Int[ArrayLike, " rows"], filter: Filter
) -> Float[Array, " rows"]:
    """What `sample` reports for `tokens`, differentiable in the logits.

    A token counts as kept even if the filter drops it: rounding, or an update, can move a sampled token past the edge.
    """
    scores, tokens = _scores(jnp.asarray(logits), filter), jnp.asarray(tokens)[:, None]
    kept = (kept_weights(lax.stop_gradient(scores), filter) > 0) | (jnp.arange(scores.shape[1]) == tokens)
    return jnp.take_along_axis(scores, tokens, axis=1)[:, 0] - jax.nn.logsumexp(scores, axis=1, where=kept)


def sample(
    logits: Float[Array, "rows vocabulary"], keys: Key[Array, " rows"], filter: Filter
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Tokens, and their log-probabilities in the filtered distribution: if greedy, in the model's own."""
    weights = kept_weights(_scores(logits, filter), filter)
    # A block, then a token in it: two short draws need far less noise than one over the vocabulary.
    blocks = jnp.pad(weights, [(0, 0), (0, -weights.shape[1] % _BLOCK)]).reshape(len(weights), -1, _BLOCK)
    greedy = filter.temperature < _COLDEST

    def draw(key: Array, blocks: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        masses = blocks.sum(1)
        block = jnp.where(greedy, blocks.max(1).argmax(), jax.random.categorical(first, jnp.log(masses)))
        offset = jnp.where(greedy, blocks[block].argmax(), jax.random.categorical(second, jnp.log(blocks[block])))
        return block * _BLOCK + offset, jnp.log(blocks[block, offset] / masses.sum())

    return jax.vmap(draw)(keys, blocks)


def kept_weights(scores: Float[Array, "rows vocabulary"], filter: Filter) -> Float[Array, "rows vocabulary"]:
    """Unnormalised probabilities, and zeros for what top-k and top-p drop. Tokens that tie are kept together."""
    weights, samples = jnp.exp(scores - scores.max(1, keepdims=True)), filter.temperature >= _COLDEST

    def top_k(weights: Array) -> Array:
        return _heaviest(weights, jnp.ones_like(weights), filter.top_k)

    def top_p(weights: Array) -> Array:
        return _heaviest(weights, weights, filter.top_p * weights.sum(1, keepdims=True))

    weights = lax.cond(samples & (filter.top_k > 0), top_k, lambda weights: weights, weights)
    return lax.cond(samples & (filter.top_p < 1), top_p, lambda weights: weights, weights)


def _scores(logits: Array, filter: Filter) -> Array:
    scaled = logits.astype(jnp.float32) / jnp.where(filter.temperature < _COLDEST, 1, filter.temperature)
    return jnp.where(jnp.arange(logits.shape[1]) < filter.vocab_size, scaled, -jnp.inf)


def _heaviest(weights: Array, amounts: Array, enough: Array) -> Array:
    """Keeps the fewest weights whose amounts add up to `enough`.

    Positive floats are ordered as their bits are, so the lightest one kept is found exactly, a bit at a time.
    """

    def as_weight(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(step: Array, bits: Array) -> Array:
        raised = bits | (1 << 29 >> step)  # No weight is above 1, so the top two bits are clear.
        total = jnp.where(weights >= as_weight(raised), amounts, 0).sum(1, keepdims=True)
        return jnp.where(total >= enough, raised, bits)

    lightest = as_weight(lax.fori_loop(0, 30, try_bit, jnp.zeros((len(weights), 1), jnp.int32), unroll=5))
    return jnp.where(weights < jnp.minimum(lightest, 1), 0, weights)
