"""Models in the tokenizer.json format, run by the tokenizers library."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import tokenizers

from intern_jax.text.control import chat_name, is_reserved

# The library needs over 100 bytes a character and gives a text to one thread, so long texts are encoded in chunks.
_CHUNK, _CONTEXT = 1 << 14, 128
_WORD_END = re.compile(r"\w(?=\W)")
_USUAL_EOS = ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>")


class JsonCodec:
    file_name = "tokenizer.json"

    def __init__(self, data: bytes, marked: Collection[str] = ()) -> None:
        """`marked` names control tokens that the file itself may not mark as special."""
        spec = json.loads(data) | {"truncation": None, "padding": None}
        model = spec["model"]
        if model.get("dropout"):
            model["dropout"] = None
        _rename(spec, chat_name)
        for token in spec["added_tokens"]:
            token["special"] = token["special"] or token["content"] in marked or is_reserved(token["content"])
        self.data = json.dumps(spec, ensure_ascii=False).encode()

        vocabulary = dict(model["vocab"])
        control = {token["content"] for token in spec["added_tokens"] if token["special"]}
        self._control = control | {name for name in vocabulary if name in marked or is_reserved(name)}
        self._marked = marked
        # Under names that no text can guess, control tokens are out of its reach, yet within that of encode_marked.
        secret = secrets.token_hex(16)
        self._hidden = {name: f"{secret}{name}{secret}" for name in self._control}
        self._engine = tokenizers.Tokenizer.from_str(json.dumps(self._plain_spec(self._hidden)))
        self._engine.add_special_tokens([self._hidden[name] for name in sorted(self._control - control)])

        self.control_ids = {name: self._engine.token_to_id(self._hidden[name]) for name in sorted(self._control)}
        self.vocab_size = max(self._engine.get_vocab().values()) + 1
        first = self._engine.encode("a").ids[:1]
        self.bos = next((name for name, index in self.control_ids.items() if [index] == first != self._ids("a")), None)
        self.eos = next((name for name in _USUAL_EOS if name in self._control), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonCodec, (self.data, self._marked)

    def encode_batch(self, texts: Sequence[str], threads: int) -> list[np.ndarray]:
        chunked = [list(self._chunks(text)) for text in texts]
        chunks = [chunk for text in chunked for chunk in text]

        def encode_share(first: int) -> None:
            for index in range(first, len(chunks), threads):
                encoded[index] = np.array(self._ids(chunks[index]), np.int32)

        encoded: list[Any] = [None] * len(chunks)
        if threads == 1:
            encode_share(0)
        else:  # The library's own pool has one size for the whole process.
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(encode_share, range(threads)))
        in_order = iter(encoded)
        return [np.concatenate(list(islice(in_order, len(text)))) for text in chunked]

    def encode_marked(self, parts: Sequence[str]) -> list[int]:
        """Encodes plain texts that alternate with names of control tokens."""
        return self._ids("".join(self._hidden[part] if index % 2 else part for index, part in enumerate(parts)))

    def decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids)

    def rules(self) -> Any:
        """All that decides the ids of plain text."""
        spec = self._plain_spec({name: f"control {index}" for name, index in self.control_ids.items()})
        # Versions of the library differ in which unset options they write.
        model = {option: value for option, value in spec["model"].items() if value}
        added = [token for token in spec["added_tokens"] if not token["special"]]
        return [spec["normalizer"], spec["pre_tokenizer"], model, added, self.vocab_size]

    def added_tokens(self) -> dict[int, tuple[str, bool]]:
        return {}  # They are in the file.

    def as_json(self, bos: str | None) -> str:
        return self.data.decode()

    def _plain_spec(self, new_names: dict[str, str]) -> dict[str, Any]:
        spec = json.loads(self.data)
        _rename(spec, lambda name: new_names.get(name, name))
        return spec

    def _ids(self, text: str) -> list[int]:
        # Unlike `encode`, this skips the offsets and releases the GIL.
        return self._engine.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _chunks(self, text: str) -> Iterator[str]:
        """Cuts at the ends of words, but only where the ids around the cut are seen to stay the same."""
        start = 0
        for near in range(_CHUNK, len(text), _CHUNK):
            for word in islice(_WORD_END.finditer(text, near, near + _CHUNK), 4):
                cut = word.end()
                left, right = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
                if self._ids(left) + self._ids(right) == self._ids(left + right):
                    yield text[start:cut]
                    start = cut
                    break
        yield text[start:]


def _rename(spec: dict[str, Any], new_name: Any) -> None:
    """Renames tokens in place, keeping their ids. No merge leads to or from a renamed token afterwards."""
    model = spec["model"]
    renamed = {name for name in dict(model["vocab"]) if new_name(name) != name}
    if isinstance(model["vocab"], dict):
        # Where both spellings of a chat token are listed, the lower id is the one that the model knows.
        by_falling_id = sorted(model["vocab"].items(), key=lambda entry: -entry[1])
        model["vocab"] = {new_name(name): index for name, index in by_falling_id}
    else:
        model["vocab"] = [[new_name(name), score] for name, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if renamed.isdisjoint((a, b, a + b))]
    if model.get("unk_token"):
        model["unk_token"] = new_name(model["unk_token"])
    added: dict[str, Any] = {}
    for token in spec["added_tokens"]:
        name = new_name(token["content"])
        added.setdefault(name, token | {"content": name})
    spec["added_tokens"] = list(added.values())
