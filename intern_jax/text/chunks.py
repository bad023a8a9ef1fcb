"""Cutting a long text without changing its ids.

Both tokenizer libraries give a text to one thread, take 50 or more bytes a character, and slow down as it outgrows
the CPU's caches.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice, product

_CHUNK, _CONTEXT, _TRIES = 1 << 14, 128, 4
_WORD_END = re.compile(r"[^\W_](?=[\s.,，。、])")


def split_text(text: str, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """Cuts at the ends of words, and only where `encode` shows that the ids around the cut stay the same."""
    start = 0
    for near in range(_CHUNK, len(text), _CHUNK):
        cuts = [word.end() for word in islice(_WORD_END.finditer(text, near, near + _CHUNK), _TRIES)]
        # A model that puts a space before every text, as Llama 2's does, needs the space at the cut skipped.
        for cut, skipped in product(cuts, (0, 1)):
            left, right = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
            if encode(left) + encode(right[skipped:]) == encode(left + right):
                yield text[start:cut]
                start = cut + skipped
                break
    yield text[start:]
