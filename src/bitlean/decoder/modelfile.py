"""Ollama's Modelfile. Its template is in Go's language, and is found by trying the Jinja one."""

import json
import re

from bitlean.encoder.chat_template import rendered
from bitlean.runtime.tokenization import Tokenization

_MARK = "Zq7TURNq7Z"


def modelfile(file: str, tokenization: Tokenization) -> str:
    lines = [f'FROM "./{file}"']
    try:
        lines.append(f'TEMPLATE """{_template(tokenization)}"""')
    except ValueError:
        lines.append("# The chat template has no plain form. Ollama takes the file's own.")
    ends = map(tokenization.tokenizer.id_to_token, tokenization.end_ids)
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and not re.search(r'["\s]', end)]
    return "\n".join(lines) + "\n"


def _between(tokenization: Tokenization, *roles: str) -> list[str]:
    """What stands around the turns, as Go's constants, so that it is never taken for code."""
    messages = [{"role": role, "content": _MARK} for role in roles]
    variables = {**tokenization.special, "add_generation_prompt": True}
    text = rendered(str(tokenization.template), messages, variables, "")
    if tokenization.adds_bos:  # llama.cpp adds it
        text = text.removeprefix(tokenization.special["bos_token"])
    if len(pieces := text.split(_MARK)) != len(roles) + 1:
        raise ValueError("it drops or repeats a turn")
    return ["{{ " + json.dumps(piece, ensure_ascii=False) + " }}" for piece in pieces]


def _template(tokenization: Tokenization) -> str:
    if not tokenization.template:
        return "{{ .Prompt }}"
    start, before_answer, before_question, end = _between(tokenization, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _between(tokenization, "system", "user")
    except ValueError:  # it has no such role
        before_system, after_system = start, '{{ "\\n\\n" }}'
    return "".join(
        [
            *("{{ if .System }}", before_system, "{{ .System }}", after_system),
            *("{{ else }}", start, "{{ end }}"),
            "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq .Role "user" }}{{ .Content }}',
            *("{{ if $last }}", end, "{{ else }}", before_answer, "{{ end }}"),
            '{{ else if eq .Role "assistant" }}{{ .Content }}',
            *("{{ if not $last }}", before_question, "{{ end }}{{ end }}{{ end }}"),
        ]
    )
