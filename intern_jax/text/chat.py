"""Chat templates, rendered so that only the template can place a control token."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from intern_jax.errors import UserError
from intern_jax.text.control import CHAT_TOKENS, SPARE, TOOL_NAMES, TURN_END, chat_name

Message = Mapping[str, Any]

CHATML = """\
{%- for message in messages %}
    {%- if message['role'] not in ['system', 'user', 'assistant', 'environment'] %}
        {{- raise_exception('the role ' + message['role'] + ' is not system, user, assistant or environment') }}
    {%- endif %}
    {{- '<|im_start|>' + message['role'] }}
    {%- if message['name'] %}
        {{- ' name=' + message['name'] }}
    {%- endif %}
    {{- '\\n' + message['content'] + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}"""

_SAMPLE = [{"role": "user", "content": "Sample question"}, {"role": "assistant", "content": "Sample reply"}]
# Stands in for a character while a template runs. Digits pass unchanged through filters such as `upper` and `tojson`.
_ESCAPE = str(secrets.randbits(128))
_ESCAPED = re.compile(_ESCAPE + "([0-9]{7})")


class ChatFormat:
    def __init__(
        self, template: str | None, control: Collection[str], variables: Mapping[str, str], bos: str | None
    ) -> None:
        """`variables` are the names that templates use, such as `eos_token`; `bos` is what every chat starts with."""
        self._variables = variables
        self._control = re.compile("(" + "|".join(map(re.escape, sorted(control, key=len, reverse=True))) + ")")
        self._escapes = {ord(name[0]): f"{_ESCAPE}{ord(name[0]):07}" for name in control}

        # A vocabulary cannot grow, so without ChatML's own token a turn ends with EOS.
        chatml = CHATML if TURN_END in control else CHATML.replace(TURN_END, "' + eos_token + '")
        chatml = _starting_with(bos, chatml)
        self.template = _starting_with(bos, SPARE.sub(lambda m: chat_name(m[0]), template)) if template else chatml
        # InternLM2's released template is ChatML that drops the names of turns.
        is_internlm2 = all(name in control for name in CHAT_TOKENS)
        if is_internlm2 and self._render(self.template, _SAMPLE, True) == self._render(chatml, _SAMPLE, True):
            self.template = chatml

    def parts(self, messages: Sequence[Message], add_generation_prompt: bool) -> list[str]:
        """The chat as plain texts that alternate with names of control tokens."""
        messages = _checked(messages)
        plain = self._render(self.template, messages, add_generation_prompt)
        # With the first characters of control tokens hidden, messages cannot spell one, alone or together.
        guarded = [self._escape(m) | ({"name": m["name"]} if m.get("name") in TOOL_NAMES else {}) for m in messages]
        parts = self._control.split(self._render(self.template, guarded, add_generation_prompt))
        parts[::2] = [_ESCAPED.sub(lambda match: chr(int(match[1])), text) for text in parts[::2]]
        if "".join(parts) == plain:
            return parts
        # The template edits markup in messages, such as <think>, which it could not see while that was hidden.
        plain_parts = self._control.split(plain)
        if plain_parts[1::2] != parts[1::2]:
            raise UserError("the chat template would turn text in a message into a control token: remove that text")
        return plain_parts

    def end_of_turn(self) -> str | None:
        _, _, after_reply = self._render(self.template, _SAMPLE, False).partition(_SAMPLE[-1]["content"])
        match = self._control.search(after_reply)
        return match[0] if match else None

    def _escape(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value.translate(self._escapes) if isinstance(value, str) else value

    def _render(self, template: str, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            return _compiled(template).render(
                messages=messages, add_generation_prompt=add_generation_prompt, tools=None, **self._variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = " ".join(str(error).split())
            raise UserError(f"the chat template failed ({cause}): correct the messages or the template") from None


def _starting_with(bos: str | None, template: str) -> str:
    if bos is None or bos in template or "bos_token" in template:
        return template
    return "{{ bos_token }}" + template


def _checked(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise UserError(f"a chat is a list of messages, not a {type(messages).__name__}: wrap them in a list")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise UserError(f'message {number} needs "role" and "content", both text: write it as {_SAMPLE[0]}')
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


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
