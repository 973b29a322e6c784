import pytest

from bitlean.chat.prompting import Chat
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from tests.chat.syntaxes import WAYS
from tests.chat.test_tools import ASKED, prompt_of

REASONERS = [name for name, way in WAYS.items() if any(way.reasoning)]
OPENING = "{% set sign = SIGN %}{% for m in messages %}{{ m.content }}{% endfor %}<think>\n"


@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_comes_apart_and_can_be_turned_off(model, name):
    way = WAYS[name]
    decoder = model(name, "so\n\ngreat <".join(way.reasoning) + way.answer + '"a film"')
    for options in ({}, {"schema": {"type": "string"}}, {"stop": "great"}):
        reply = decoder.respond(ASKED, **options)
        assert (reply.reasoning, reply.text) == ("so\n\ngreat <", '"a film"')
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens
    assert decoder.chat(ASKED) == '"a film"'
    assert decoder.chat(ASKED, stop="fi") == '"a '
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert not decoder.respond(ASKED, max_new_tokens=40, **off).reasoning


def test_a_prompt_may_open_it(model):
    decoder = model("qwen3.5", "so\n</think>\n\n7", OPENING)
    for options in ({}, {"schema": {"const": 7}}):
        assert decoder.respond(ASKED, **options)[:2] == ("7", "so")
    assert decoder.respond(ASKED, max_new_tokens=1, logprobs=True).text == ""
    ids, text = prompt_of(decoder, *Chat(ASKED, reasoning_effort="none"))
    assert text.endswith("<think>\n</think>\n\n") and len(ids) < 20


def test_the_template_is_told(model):
    decoder = model("hermes", None, "{{ enable_thinking }} {{ reasoning_effort }} {{ more }}")
    assert prompt_of(decoder, *Chat(ASKED, reasoning_effort="xhigh"))[1] == "True high "
    ids, text = prompt_of(decoder, *Chat(ASKED, reasoning_effort="none", variables={"more": "<s>"}))
    assert text == "False low <s>" and 2 not in ids
    with pytest.raises(ValueError, match="reasoning_effort must be"):
        decoder.respond(ASKED, reasoning_effort="much")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("hermes", "m.reasoning_content"),
        ("gpt-oss", "m.thinking"),
        ("gemma 4", "m.reasoning"),
        ("ministral", "m.content[0].thinking"),
    ],
)
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_it_goes_back_as_each_template_expects(model, name, shown, key):
    decoder = model(name, None, "{% set sign = SIGN %}{% set m = messages[1] %}{{ " + shown + " }}")
    chat = [*ASKED, {"role": "assistant", "content": "a", key: "so great"}, *ASKED]
    assert prompt_of(decoder, chat)[1] == "so great"


def test_the_chat_command_keeps_it_out_of_the_output(model, capsys, monkeypatch):
    decoder = model("hermes", "<think>so great</think>a film")
    monkeypatch.setattr(Decoder, "from_pretrained", lambda *_, **__: decoder)
    assert main(["chat", "any", "--prompt", "a"]) == 0
    assert capsys.readouterr() == ("a film\n", "so great\n\n")
    assert main(["chat", "any", "--prompt", "a", "--max-new-tokens", "2"]) == 1
    assert "--max-new-tokens" in capsys.readouterr().err
