"""Ollama's Modelfile. Its template is in Go's language, and is found by trying the Jinja one."""

import json
import logging
import re
from contextlib import suppress

from bitlean.decoder.model_settings import sampling_settings
from bitlean.errors import UserError
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization

log = logging.getLogger(__name__)

_MARK, _DATE = "Zq7TURNq7Z", "Zq7DATEq7Z"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Ollama joins neighbouring turns of one role, and cuts a long chat at any message.
_PROBES = ("u", "uau", "uauau", "au", "auau")


class _NoPlainForm(ValueError):
    """The chat template does more than to put fixed texts between the turns."""


def modelfile(file: str, tokenization: Tokenization) -> str:
    lines = [f'FROM "./{file}"']
    try:
        lines.append(f'TEMPLATE """{_template(tokenization)}"""')
    except (_NoPlainForm, UserError) as error:
        cause = error if isinstance(error, _NoPlainForm) else "it refuses a plain chat"
        message = f"The Modelfile has no TEMPLATE, since {cause}. Ollama takes the GGUF file's own."
        log.warning(message)
        lines.append(f"# {message}")
    ends = map(tokenization.tokenizer.id_to_token, tokenization.end_ids)
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and not re.search(r'["\s]', end)]
    for name, value in sampling_settings(tokenization.generation).items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return "\n".join(lines) + "\n"


def _between(tokenization: Tokenization, roles: str) -> list[str]:
    """What stands around the turns of a chat, whose roles are given by their first letters."""
    marks = [f"{_MARK}{index}{_MARK}" for index in range(len(roles))]
    messages = [
        {"role": _ROLES[role], "content": mark} for role, mark in zip(roles, marks, strict=True)
    ]
    variables = {
        **tokenization.special,
        "add_generation_prompt": True,
        "strftime_now": lambda _: _DATE,
    }
    text = rendered(str(tokenization.template), messages, variables, "")
    if _DATE in text:
        raise _NoPlainForm("the chat template writes the date")
    if tokenization.adds_bos:  # llama.cpp adds it
        text = text.removeprefix(tokenization.special["bos_token"])
    pieces = text.split(_MARK)
    if pieces[1::2] != [str(index) for index in range(len(roles))]:
        raise _NoPlainForm("the chat template drops, repeats or moves a turn")
    return pieces[::2]


def _template(tokenization: Tokenization) -> str:
    if not tokenization.template:
        return "{{ .Prompt }}"
    start, before_answer, before_question, end = _between(tokenization, "uau")
    try:
        before_system, after_system, _ = _between(tokenization, "su")
    except UserError:  # it has no such role
        before_system, after_system = start, "\n\n"
    openings = []
    for system, before_first in (("", start), ("s", after_system)):
        # A template that refuses to start with an answer gets an empty question before it.
        before_first_answer = before_first + before_answer
        with suppress(UserError):
            before_first_answer = _between(tokenization, f"{system}au")[-3]
        openings.append({"u": before_first, "a": before_first_answer})
        for roles in _PROBES:
            later = [before_question if role == "u" else before_answer for role in roles[1:]]
            expected = [before_system] if system else []
            expected += [openings[-1][roles[0]], *later, end]
            with suppress(UserError):
                if _between(tokenization, system + roles) != expected:
                    raise _NoPlainForm("the chat template writes a turn otherwise in a longer chat")

    def turn(role: str, before: str) -> str:
        alone, after_system = (_constant(opening[role]) for opening in openings)
        return (
            f"{{{{ if $started }}}}{_constant(before)}{{{{ else if $.System }}}}{after_system}"
            f"{{{{ else }}}}{alone}{{{{ end }}}}{{{{ $started = true }}}}{{{{ .Content }}}}"
        )

    return "".join(
        [
            *("{{ if .System }}", _constant(before_system), "{{ .System }}{{ end }}"),
            "{{ $started := false }}{{ range $i, $_ := .Messages }}",
            *('{{ if eq .Role "user" }}', turn("u", before_question)),
            *("{{ if eq (len (slice $.Messages $i)) 1 }}", _constant(end), "{{ end }}"),
            *('{{ else if eq .Role "assistant" }}', turn("a", before_answer), "{{ end }}{{ end }}"),
        ]
    )


def _constant(text: str) -> str:
    """In Go, so that the text is never taken for code."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
