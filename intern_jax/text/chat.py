"""Chat templates, rendered so that only the template can place a control token."""

import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from intern_jax.errors import UserError
from intern_jax.text.chat_templates import AS_ACTIONS, AS_OPENAI, AS_TEXT, CHATML
from intern_jax.text.control import CHAT_TOKENS, SPARE, TURN_END, chat_name
from intern_jax.text.messages import Chat, is_trained, names_a_tool

_QUESTION, _REPLY = {"role": "user", "content": "Sample question"}, {"role": "assistant", "content": "Sample reply"}
_SAMPLE = Chat([_QUESTION, _REPLY])
_CALL = {"type": "function", "function": {"name": "sample", "arguments": {"value": "Sample argument"}}}
_TOOL_SAMPLE = Chat(
    [_QUESTION, {**_REPLY, "tool_calls": [_CALL]}, {"role": "tool", "content": "Sample result"}],
    [{"name": "sample", "description": "Sample function", "parameters": {"type": "object", "properties": {}}}],
)
# Stands in for a character while a template runs. Digits pass unchanged through filters such as `upper` and `tojson`.
_ESCAPE = str(secrets.randbits(128))
_ESCAPED = re.compile(_ESCAPE + "([0-9]{7})")


class Reply(NamedTuple):
    """Starts at character `offset` of the text `parts[first]`, and ends with the control token `parts[last]`."""

    first: int
    offset: int
    last: int


class ChatFormat:
    def __init__(
        self, template: str | None, control: Collection[str], variables: Mapping[str, str], bos: str | None
    ) -> None:
        """`variables` are the names that templates use, such as `eos_token`; `bos` is what every chat starts with."""
        self._variables = variables
        self._control = re.compile("(" + "|".join(map(re.escape, sorted(control, key=len, reverse=True))) + ")")
        self._initials = re.compile("|".join(re.escape(initial) for initial in {name[0] for name in control}))
        self._has_actions = all(name in control for name in CHAT_TOKENS)

        # A vocabulary cannot grow, so without ChatML's own token a turn ends with EOS.
        chatml = CHATML if TURN_END in control else CHATML.replace(TURN_END, "' + eos_token + '")
        chatml = _starting_with(bos, chatml)
        for preamble in (AS_ACTIONS, AS_TEXT, AS_OPENAI):
            template = template and template.removeprefix(preamble)
        self._body = _starting_with(bos, SPARE.sub(lambda m: chat_name(m[0]), template)) if template else chatml
        # InternLM2's released template is ChatML that drops the names of turns.
        if self._has_actions and self._run(self._body, _SAMPLE, True) == self._run(chatml, _SAMPLE, True):
            self._body = chatml

    @cached_property
    def template(self) -> str:
        return self._preamble + self._body

    @cached_property
    def end_of_turn(self) -> str | None:
        _, _, after_reply = self._render(_SAMPLE, False).partition(_REPLY["content"])
        match = self._control.search(after_reply)
        return match[0] if match else None

    def parts(self, chat: Chat, add_generation_prompt: bool) -> list[str]:
        """The chat as plain texts that alternate with names of control tokens."""
        plain = self._render(chat, add_generation_prompt)
        # With the first characters of control tokens hidden, messages cannot spell one, alone or together.
        messages = [self._escape(m) | ({"name": m["name"]} if names_a_tool(m) else {}) for m in chat.messages]
        guarded = Chat(messages, self._escape(chat.tools))
        if guarded == chat:
            return self._control.split(plain)
        parts = self._control.split(self._render(guarded, add_generation_prompt))
        parts[::2] = [_ESCAPED.sub(lambda match: chr(int(match[1])), text) for text in parts[::2]]
        if "".join(parts) == plain:
            return parts
        # The template edits markup in messages, such as <think>, which it could not see while that was hidden.
        plain_parts = self._control.split(plain)
        if plain_parts[1::2] != parts[1::2]:
            raise UserError("the chat template would turn text in a message into a control token: remove that text")
        return plain_parts

    def trained_replies(self, chat: Chat, parts: list[str]) -> list[Reply]:
        """A reply is what the model would have to generate: all from its prompt up to a token that stops it."""
        if not self._suits_training:
            raise UserError(
                "in the chat template, a reply does not follow the generation prompt and end with a control token: "
                "change the template"
            )
        return self._replies(chat, parts)

    def _replies(self, chat: Chat, parts: list[str]) -> list[Reply]:
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        starts = self._after_headers(parts)
        if len(starts) != len(turns):
            starts = [self._after_prompt(chat, turn, parts) for turn in turns]
        replies = []
        for turn, (first, offset) in zip(turns, starts, strict=True):
            if is_trained(chat.messages[turn]):
                last = next((at for at in range(first + 1, len(parts), 2) if parts[at] in self._stops), None)
                if last is None:
                    raise _unclear_reply(turn)
                replies.append(Reply(first, offset, last))
        return replies

    def _after_headers(self, parts: list[str]) -> list[tuple[int, int]]:
        """The quick way, for headers that hold a control token and so cannot be forged."""
        *marks, text = self._header[1:] or [""]
        return [
            (at, len(text))
            for at in range(len(marks) + 1, len(parts), 2)
            if marks and parts[at - len(marks) : at] == marks and parts[at].startswith(text)
        ]

    def _after_prompt(self, chat: Chat, turn: int, parts: list[str]) -> tuple[int, int]:
        # Templates may reword earlier turns as a chat grows, so the place is counted in control tokens.
        prompt = self.parts(Chat(chat.messages[:turn], chat.tools), True)
        first, text = len(prompt) - 1, prompt[-1]
        if prompt[1::2] == parts[1:first:2]:
            offset = len(os.path.commonprefix([text, parts[first]]))  # noqa: RUF071
            # A prompt may open the reply with words, such as <think>, that a finished turn lacks.
            if len(text) - offset <= len(self._header[-1]):
                return first, offset
        raise _unclear_reply(turn)

    @cached_property
    def _header(self) -> list[str]:
        """The parts that the generation prompt adds."""
        without, prompt = (self._render(Chat([_QUESTION]), add) for add in (False, True))
        return self._control.split(prompt[len(without) :] if prompt.startswith(without) else "")

    @cached_property
    def _stops(self) -> set[str]:
        return {name for name in (self.end_of_turn, self._variables["eos_token"]) if name}

    @cached_property
    def _suits_training(self) -> bool:
        sample = Chat([_QUESTION, _REPLY, _QUESTION])
        parts = self.parts(sample, False)
        try:
            [(first, offset, last)] = self._replies(sample, parts)
        except UserError:
            return False
        text = "".join(parts[first:last])[offset:]
        return _REPLY["content"] in text and _QUESTION["content"] not in text

    @cached_property
    def _preamble(self) -> str:
        """The first way of writing tools under which the template shows all of a sample, or none."""
        for preamble in [AS_ACTIONS] * self._has_actions + [AS_OPENAI, AS_TEXT]:
            try:
                text = self._run(preamble + self._body, _TOOL_SAMPLE, False)
            except UserError:
                continue
            after_call, result, _ = text.partition("Sample argument")[2].partition("Sample result")
            # A template's own syntax is of use only if calls in it can be read back.
            is_readable = preamble == AS_ACTIONS or "<tool_call>" in text
            if (
                is_readable
                and "Sample function" in text
                and result
                and self._stops.intersection(self._control.findall(after_call))
            ):
                return preamble
        return ""

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._initials.sub(_hide, value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _render(self, chat: Chat, add_generation_prompt: bool) -> str:
        if not chat.uses_tools:  # The preamble would change nothing, and take longer than the rest.
            return self._run(self._body, chat, add_generation_prompt)
        if not self._preamble:
            raise UserError("the chat template cannot show tools, even as text: leave them out, or change the template")
        return self._run(self.template, chat, add_generation_prompt)

    def _run(self, template: str, chat: Chat, add_generation_prompt: bool) -> str:
        try:
            return _compiled(template).render(
                messages=chat.messages, tools=chat.tools, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = " ".join(str(error).split())
            raise UserError(f"the chat template failed ({cause}): correct the messages or the template") from None


def _hide(match: re.Match[str]) -> str:
    return f"{_ESCAPE}{ord(match[0]):07}"


def _unclear_reply(turn: int) -> UserError:
    return UserError(
        f"the chat template moves message {turn + 1} as the chat grows, so its tokens cannot be told apart: "
        "end the chat with that reply, or change the template"
    )


def _starting_with(bos: str | None, template: str) -> str:
    if bos is None or bos in template or "bos_token" in template:
        return template
    return "{{ bos_token }}" + template


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@cache
def _compiled(template: str) -> jinja2.Template:
    """Compiles with the settings and helpers that templates on the hub are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # {% generation %} only marks the assistant's text, so a block that does nothing stands in for it.
    return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))
