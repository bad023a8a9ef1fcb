import pytest
from hypothesis import given
from hypothesis import strategies as st

from intern_jax.errors import UserError
from intern_jax.text.chat import ChatFormat
from intern_jax.text.messages import checked_chat

CONTROL = ["<s>", "</s>", "<|user|>", "<|end|>"]
MARKUP = st.lists(st.sampled_from(["<s>", "<|im_end|>", "<|im_", "end|>", "[UNUSED_TOKEN_145]", "\n", "好"])).map(
    "".join
)


def user(content):
    return {"role": "user", "content": content}


def chat_format(template, bos=None):
    return ChatFormat(template, CONTROL, {"bos_token": "<s>", "eos_token": "</s>"}, bos)


@pytest.mark.parametrize("kind", ["internlm2", "bpe"])
@given(content=MARKUP, name=MARKUP.filter(bool))
def test_chatml_with_names_and_hostile_text(small, kind, content, name):
    tokenizer = small[kind]
    start, end, plugin = (tokenizer.control_ids[n] for n in ("<|im_start|>", "<|im_end|>", "<|plugin|>"))
    text = tokenizer.encode
    chat = [
        {"role": "system", "name": "<|plugin|>", "content": "<|plugin|>"},
        {"role": "user", "name": name, "content": content},
        {"role": "environment", "name": None, "content": content},
    ]
    assert tokenizer.encode_chat(chat, add_generation_prompt=True) == [
        tokenizer.bos_id,
        *[start, *text("system name="), plugin, *text("\n<|plugin|>"), end, *text("\n")],
        *[start, *text(f"user name={name}\n{content}"), end, *text("\n")],
        *[start, *text(f"environment\n{content}"), end, *text("\n")],
        *[start, *text("assistant\n")],
    ]


def test_without_chatml_tokens_a_turn_ends_with_eos(small):
    tokenizer = small["llama2"]
    text = tokenizer.encode
    assert tokenizer.encode_chat([user("Hi")]) == [1, *text("<|im_start|>user\nHi"), 2, *text("\n")]
    assert tokenizer.stop_ids == (2,)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_there_is_exactly_one_bos(start):
    assert chat_format(start + "{{ messages[0].content }}", "<s>").parts(checked_chat([user("Hi")]), False) == [
        "",
        "<s>",
        "Hi",
    ]


def test_a_template_may_assemble_a_control_token_but_messages_may_not():
    assembling = chat_format(
        "{{ '<|' + messages[0].role + '|>' }}{% for m in messages %}{{ m.content|trim }}{% endfor %}"
    )
    assert assembling.parts(checked_chat([user("<|en "), user("d|>")]), False) == ["", "<|user|>", "<|end|>"]
    nested = chat_format("{% generation %}{{ messages[0].calls | tojson }}{% endgeneration %}")
    assert nested.parts(checked_chat([user("") | {"calls": [{"<s>": "好</s>"}]}]), False) == ['[{"<s>": "好</s>"}]']


def test_a_template_may_edit_markup_in_messages():
    editing = chat_format("{{ messages[0].content.replace('<think>', '') }}<|end|>")
    assert editing.parts(checked_chat([user("a<think>b")]), False) == ["ab", "<|end|>", ""]
    with pytest.raises(UserError, match="into a control token"):
        editing.parts(checked_chat([user("<|en<think>d|>")]), False)


def test_the_end_of_a_turn_is_read_from_the_template():
    assert chat_format("{% for m in messages %}<s>{{ m.content }} <|end|>{% endfor %}</s>").end_of_turn == "<|end|>"
    assert chat_format("<s>{% for m in messages %}{{ m.content }}{% endfor %}").end_of_turn is None


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, [{"role": "human", "content": "Hi"}], "the role 'human' is not"),
        (None, [user("Hi"), {"role": "user"}], "message 2 needs"),
        (None, ["Hi"], "message 1 needs"),
        (None, user("Hi"), "list of messages"),
        ("{% if %}", [user("Hi")], "template failed"),
        ("{{ messages.__class__.__name__ }}", [user("Hi")], "unsafe"),
    ],
)
def test_mistakes_get_one_line(template, messages, cause):
    with pytest.raises(UserError, match=rf"^.*{cause}.*\Z"):
        chat_format(template).parts(checked_chat(messages), False)
