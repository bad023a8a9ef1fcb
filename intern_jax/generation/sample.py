"""A short sample from a small model. Each token costs a whole forward pass."""

import functools

import jax
import numpy as np

from intern_jax.model.internlm2 import InternLM2
from intern_jax.text.tokenizer import Tokenizer


def sample_text(model: InternLM2, tokenizer: Tokenizer, prompt: str, new_tokens: int, temperature: float = 0.7) -> str:
    @functools.partial(jax.jit, out_shardings=model.mesh.sharding())
    def last_logits(model: InternLM2, row: jax.Array, length: int) -> jax.Array:
        return model(row)[0, length - 1, : tokenizer.vocab_size]

    ids = [tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id, *tokenizer.encode(prompt)]
    # One length throughout, so one compilation. Later tokens cannot affect earlier logits.
    row, random = np.pad([ids], [(0, 0), (0, new_tokens)]), np.random.default_rng(0)
    for position in range(len(ids), row.shape[1]):
        logits = np.asarray(last_logits(model, row, position))
        row[0, position] = np.argmax(logits / temperature + random.gumbel(size=len(logits)))
        if row[0, position] in tokenizer.stop_ids:
            return tokenizer.decode(row[0, 1:position].tolist())
    return tokenizer.decode(row[0, 1:].tolist())
