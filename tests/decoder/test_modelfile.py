"""The Modelfile's template gives the prompts of the chat template, or there is none."""

import json
import re

import pytest

from bitlean.convert.modelfile import modelfile
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization
from tests.decoder.language_models import TEMPLATE, byte_level

DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
)
NO_ANSWER_FIRST = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('alternate') }}{% endif %}"
)
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}{% endfor %}"
)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def recipe_for(template):
    return modelfile("m.gguf", Tokenization(byte_level(), {}, (3,), template))


def chat_of(roles):
    return [{"role": ROLES[role], "content": f"text {i}"} for i, role in enumerate(roles)]


def as_ollama_renders(recipe, chat):
    """By way of Jinja, for the few actions of Go's templates that bitlean writes."""
    words = {
        r"\$started := false": "set own = namespace(started=false)",
        r"\$started = true": "set own.started = true",
        r"range \$i, \$_ := \.Messages": "for m in messages",
        r"eq \(len \(slice \$\.Messages \$i\)\) 1": "loop.last",
        r"eq \.Role": "m.role ==",
        r"\$started": "own.started",
        r"\$?\.System": "system",
        r"\.Content": "m.content",
        "^else if": "elif",
    }
    template, opened, jinja = recipe.split('"""')[1], [], ""
    for action in re.findall(r'\{\{ ("(?:\\.|[^"\\])*"|.*?) \}\}', template):
        if action.startswith('"'):
            jinja += "{{ %s }}" % json.dumps(json.loads(action))  # noqa: UP031
            continue
        for go, python in words.items():
            action = re.sub(go, python, action)
        if (keyword := action.split()[0]) in ("if", "for"):
            opened.append(keyword)
        action = f"end{opened.pop()}" if keyword == "end" else action
        jinja += (
            "{{ " + action + " }}" if keyword in ("system", "m.content") else "{% " + action + " %}"
        )
    return rendered(jinja, chat, {"system": chat[0]["content"] * (chat[0]["role"] == "system")}, "")


@pytest.mark.parametrize("start", ["", DEFAULT_SYSTEM])
@pytest.mark.parametrize("roles", ["u", "su", "uau", "suauau", "au", "sau", "auau"])
def test_the_prompt_is_the_templates(start, roles):
    expected = rendered(start + TEMPLATE, chat_of(roles), {"add_generation_prompt": True}, "")
    assert as_ollama_renders(recipe_for(start + TEMPLATE), chat_of(roles)) == expected


def test_a_first_answer_stays_the_assistants_where_the_template_refuses_it():
    prompt = as_ollama_renders(recipe_for(NO_ANSWER_FIRST + TEMPLATE), chat_of("au"))
    assert "<|im_start|>assistant\ntext 0<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ strftime_now('%d %b %Y') }}" + TEMPLATE, "writes the date"),
        (SYSTEM_IN_LAST_TURN, "moves a turn"),
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "longer chat"),
    ],
)
def test_without_a_plain_form_there_is_none(template, cause, caplog):
    assert "\nTEMPLATE" not in recipe_for(template) and cause in caplog.text
