import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intern_jax.text.streaming import TextStream

KINDS = ["internlm2", "llama2", "unigram", "bpe"]


def pieces(tokenizer, ids, stop_strings=()):
    stream = TextStream(tokenizer, stop_strings)
    return [*map(stream.add, ids), stream.flush()]


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_join_to_the_whole_and_hold_no_broken_character(small, fuzzed, kind):
    for text in [*fuzzed[::7], "🦙" * 40]:
        ids = small[kind].encode(text)
        assert "".join(pieces(small[kind], ids)) == small[kind].decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_any_ids_at_all(small, kind):
    """Half of these are raw bytes and control tokens."""
    for seed in range(40):
        draw = random.Random(seed)
        ids = [draw.randrange(draw.choice([260, small[kind].vocab_size])) for _ in range(80)]
        assert "".join(pieces(small[kind], ids)) == small[kind].decode(ids)


def test_text_comes_as_soon_as_it_is_certain(small):
    tokenizer = small["internlm2"]
    assert pieces(tokenizer, tokenizer.encode("🦙")) == ["", "", "", "🦙", ""]
    ids = [token for character in "aENbE" for token in tokenizer.encode(character)]
    assert pieces(tokenizer, ids, ["END"]) == ["a", "", "", "ENb", "", "E"]


@given(st.text("the 你🦙", max_size=60), st.lists(st.text("the 你🦙", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_stop_string_that_is_complete_first(small, text, stops):
    wanted = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            wanted = text[: end - max(lengths)]
            break
    assert "".join(pieces(small["bpe"], small["bpe"].encode(text), stops)) == wanted


def test_the_work_for_a_token_does_not_grow(small, monkeypatch):
    tokenizer, sizes = small["internlm2"], []
    lead_byte, decode = tokenizer.encode("🦙")[0], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    pieces(tokenizer, [lead_byte] * 500 + tokenizer.encode("the text " * 500), ["never"])
    assert max(sizes) < 20
