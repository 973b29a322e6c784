"""A tiny model for each way to write calls, with what a real one would write."""

import json
from typing import NamedTuple

from tests.decoder.language_models import byte_level, save_language_model

PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Tells", "parameters": PLACE},
    },
    {"type": "function", "function": {"name": "weather_now"}},
]
CITY = 'Köln "1", <b>}\nx'
FIRST = {"city": CITY, "days": 2, "exact": True, "tags": ["7", "a"]}
CALLS = [("weather", FIRST), ("weather_now", {})]
_JSON, _CITY = (json.dumps(value, ensure_ascii=False) for value in (FIRST, CITY))
_ONE, _TWO = (
    f'{{"name": "weather", "arguments": {_JSON}}}',
    '{"name": "weather_now", "arguments": {}}',
)
_HERMES = f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>"
_XML = {"city": CITY, "days": "2", "exact": "True", "tags": '["7", "a"]'}


class Way(NamedTuple):
    sign: str  # by which its template is known
    tokens: list[str]
    calls: str
    count: int = 2  # of CALLS
    are_special: bool = True
    reasoning: tuple[str, str] = ("", "")
    answer: str = ""  # what stands before one


_THINK = "<think>\n", "\n</think>\n\n"
_HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
_GPT_OSS = {
    "count": 1,
    "reasoning": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "answer": "<|channel|>final<|message|>",
}
WAYS = {
    "plain": Way("", [], _HERMES),
    "hermes": Way(
        "<tool_call></think>",
        ["<tool_call>", "</tool_call>", "<think>", "</think>", "</tool_response>"],
        _HERMES,
        are_special=False,
        reasoning=_THINK,
    ),
    "hermes as text": Way("<tool_call></think>", [], _HERMES, reasoning=_THINK),
    "qwen3.5": Way(
        "<parameter=</think>",
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        "<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _XML.items())
        + "</function>\n</tool_call>\n"
        + "<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
        are_special=False,
        reasoning=_THINK,
    ),
    "llama 3.2": Way("ipython", ["<|python_tag|>"], _ONE.replace("arguments", "parameters"), 1),
    "llama 3.1": Way(
        "ipython", ["<|python_tag|>"], "<|python_tag|>" + _ONE.replace("arguments", "parameters"), 1
    ),
    "granite 3": Way("<|tool_call|>", ["<|tool_call|>"], f"<|tool_call|>[{_ONE}, {_TWO}]"),
    "nemo": Way("[TOOL_CALLS]", ["[TOOL_CALLS]"], f"[TOOL_CALLS][{_ONE}, {_TWO}]"),
    "mistral 0.3": Way("[TOOL_CALLS] [", ["[TOOL_CALLS]"], f"[TOOL_CALLS] [{_ONE}, {_TWO}]"),
    "ministral": Way(
        "[ARGS][THINK]",
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]weather_now[ARGS]{{}}",
        reasoning=("[THINK]", "[/THINK]"),
    ),
    "lfm2": Way(
        "List of tools",
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        f"<|tool_call_start|>[weather(city={_CITY}, days=2, exact=True, tags=['7', 'a']), "
        "weather_now()]<|tool_call_end|>",
    ),
    "gemma 4": Way(
        "<|tool_call><channel|>",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        f"<|tool_call>call:weather{{city:~{CITY}~,days:2,exact:true,tags:[~7~,~a~]}}<tool_call|>"
        "<|tool_call>call:weather_now{}<tool_call|>".replace("~", '<|"|>'),
        reasoning=("<|channel>thought\n", "\n<channel|>"),
    ),
    "gpt-oss": Way(
        "harmony",
        _HARMONY,
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        **_GPT_OSS,
    ),
    "gpt-oss, with the name first": Way(
        "harmony",
        _HARMONY,
        f" to=functions.weather<|channel|>commentary json<|message|>{_JSON}",
        **_GPT_OSS,
    ),
}

# It shows tools, and leaves it to bitlean to write earlier calls.
_TEMPLATE = (
    "{% set sign = SIGN %}{% if tools and sign %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def save_way(folder, name, template=_TEMPLATE, **settings):
    way = WAYS[name]

    def backend():
        tokenizer = byte_level()
        (tokenizer.add_special_tokens if way.are_special else tokenizer.add_tokens)(way.tokens)
        return tokenizer

    template = template.replace("SIGN", json.dumps(way.sign))
    save_language_model(
        folder, "llama", backend, template, max_position_embeddings=4000, **settings
    )
    return folder
