import json
from itertools import groupby, pairwise

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from intern_jax.text.tool_calls import CodeCall, FunctionCall, MalformedCall, ReplyParser
from tests.chat.scripted import END, bytewise, ids, notebook, plugin, wrapped

BODY, CALL = '{"name": "weather", "parameters": {"city": "上海"}}', FunctionCall("weather", {"city": "上海"})


def parsed(tokenizer, reply, **options):
    parser = ReplyParser(tokenizer, **options)
    tokens = ids(tokenizer, reply) if isinstance(reply, str) else reply
    pieces = [piece for token in tokens for piece in parser.add(token)] + parser.finish()
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    return [piece for is_text, run in runs for piece in (["".join(run)] if is_text else run)]


@pytest.mark.parametrize(
    ("reply", "pieces"),
    [
        ("  你好 <b\n", ["  你好 <b\n"]),
        (f"好的。{plugin(BODY)}\n", ["好的。", CALL]),
        (f"<|action_start|> <|plugin|>{BODY}\n\n<|action_end|> done", [CALL, "done"]),
        (f"<|action_start|>{BODY}", [CALL]),
        (f"<|action_start|><|plugin|>{BODY}{notebook('x')}{plugin(BODY)}", [CALL, CodeCall("x"), CALL]),
        (plugin(f"```json\n{BODY}\n```"), [CALL]),
        (plugin(json.dumps({"name": "weather", "arguments": '{"city": "上海"}'})), [CALL]),
        (plugin('{"name": "now"}'), [FunctionCall("now", {})]),
        (notebook("if x:\n    print('```')"), [CodeCall("if x:\n    print('```')")]),
        ("<|action_start|><|interpreter|>\n\n```\nx\n```\n<|action_end|>", [CodeCall("x")]),
        ("<|action_start|><|interpreter|>1 + 1<|action_end|>", [CodeCall("1 + 1")]),
        ("a<|action_end|>b<|plugin|>c<|im_start|>d", ["abcd"]),
        (f"<tool_call>{BODY}</tool_call>", [f"<tool_call>{BODY}</tool_call>"]),
    ],
)
def test_actions_by_id(reply, pieces):
    assert parsed(bytewise(), reply + END) == pieces


def test_text_that_spells_a_marker_stays_text():
    text = f"{plugin(BODY)}{END}[UNUSED_TOKEN_145]"
    assert parsed(bytewise(), bytewise().encode(text)) == [text]


def test_the_real_vocabulary(real):
    reply = [*real.encode("好的"), 92541, 92538, *real.encode(f"\n{BODY}"), 92540]
    assert parsed(real, [*reply, 92542]) == parsed(real, [*reply, 2]) == ["好的", CALL]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "{'name': 'f'}",
        '{"name": "f", "parameters": {"a": 1,}}',
        '["f"]',
        '{"name": 1}',
        '{"name": "f", "parameters": [1]}',
        '{"name": "f", "args": {"a": 1}}',
        '{"name": "f", "arguments": "{"}',
        '{"name": "f", "parameters": {"a": NaN}}',
        '{"name": "f", "parameters": {"a": "\\ud800"}}',
        pytest.param('{"name": "f", "parameters": {"a": ' + "[" * 600 + "]" * 600 + "}}", id="deep"),
    ],
)
def test_a_bad_call_is_reported_with_its_text(body):
    for tokenizer, reply in [(bytewise(), plugin(body)), (bytewise(False), f"<tool_call>{body}</tool_call>")]:
        (call,) = parsed(tokenizer, reply + END)
        assert isinstance(call, MalformedCall) and call.text.startswith(body)


def test_a_reply_that_is_cut_off_runs_nothing_and_shows_no_marker():
    (call,) = parsed(bytewise(), "<|action_start|><|interpreter|>remove(folder)")
    assert call == MalformedCall("<|interpreter|>", "remove(folder)", "was cut off")
    assert parsed(bytewise(False), "Wait<tool_ca") == ["Wait"]
    assert parsed(bytewise(False), f"1 <{END}") == ["1 <"]


def test_tags_are_text_when_no_tool_was_offered():
    text = f"<tool_call>{BODY}</tool_call>"
    assert parsed(bytewise(False), text + END, tools_offered=False) == [text]


@given(
    st.lists(st.sampled_from(["<", "<tool", "</tool_call>", "<tool_call>", '"', "\\", "好"]), max_size=4).map("".join),
    st.sampled_from(["", "a < b <tool", "<<"]),
    st.sets(st.integers(1, 200)),
)
def test_tags_are_found_wherever_the_tokens_break(argument, before, cuts):
    body = json.dumps({"name": "f", "arguments": {"a": argument}}, ensure_ascii=False)
    text = f"{before}<tool_call>\n{body}\n</tool_call>\n<tool_call>{BODY}</tool_call> so</tool_call> <3"
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None]) if text[start:end]]
    vocabulary = {chunk: index for index, chunk in enumerate(dict.fromkeys([*chunks, "a"]))}
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    built.decoder = tokenizers.decoders.Fuse()
    tokenizer = wrapped(built, [])
    pieces = parsed(tokenizer, [*map(vocabulary.get, chunks), tokenizer.eos_id])
    assert pieces == [*filter(None, [before]), FunctionCall("f", {"a": argument}), CALL, "so <3"]


@given(st.lists(st.sampled_from(["<|action_start|>", "<|action_end|>", "<|plugin|>", "<|interpreter|>", *'{"`好 '])))
def test_no_order_of_markers_leaks_one(parts):
    pieces = parsed(bytewise(), "".join(parts))
    assert not any("<|" in str(piece) for piece in pieces)
    assert sum(not isinstance(piece, str) for piece in pieces) == parts.count("<|action_start|>")


def test_prose_that_mentions_the_tag_stays_text():
    assert parsed(bytewise(False), "Write <tool_call> before a call." + END) == ["Write <tool_call> before a call."]
