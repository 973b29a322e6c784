import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from bitlean.cli.main import main
from bitlean.decoder import Decoder
from tests.chat.schemas import made_up
from tests.chat.test_tools import ASKED
from tests.decoder.language_models import byte_level, save_language_model, sentencepiece
from tests.decoder.test_generation import counting_tokens


class Verdict(pydantic.BaseModel, extra="forbid"):
    overall_sentiment: Literal["great", "awful"]
    recommended: bool


@pytest.mark.parametrize("backend", [byte_level, sentencepiece])
def test_of_made_up_schemas_each_finished_reply_is_valid(backend, tmp_path):
    save_language_model(tmp_path, backend=backend)
    decoder, finished = Decoder.from_pretrained(tmp_path), 0
    for seed in range(100 * (backend is byte_level), 100 + 100 * (backend is byte_level)):
        options = {"seed": seed} if seed % 4 else {}
        reply = decoder.respond(
            ASKED, schema=(schema := made_up(seed)), max_new_tokens=150, **options
        )
        if reply.finish_reason == "stop":
            jsonschema.validate(
                json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker()
            )
            finished += 1
    assert finished > 60


def test_forced_tokens_go_in_as_one_step(model, monkeypatch):
    steps = counting_tokens(decoder := model("plain"), monkeypatch)
    reply = decoder.respond(ASKED, schema=Verdict)
    Verdict.model_validate_json(reply.text)
    assert len(steps) <= 4 and reply.usage.completion_tokens > 40
    scored = decoder.respond(ASKED, schema=Verdict, logprobs=True)
    assert b"".join(one.bytes for one in scored.logprobs).decode() == scored.text


def test_generate_takes_one_too_whatever_else_is_asked(model):
    options = {"min_new_tokens": 200, "repetition_penalty": 50, "min_p": 0.9, "top_k": 1}
    for text in model("plain").generate(["the", "a film"], schema=Verdict, **options):
        Verdict.model_validate_json(text)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"properties": {"k": {"not": {"const": 1}}}}, "not"),
        ({"if": {"const": 1}, "then": {"const": 2}}, "if"),
        ({"propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"type": "string", "pattern": "(?=a)b"}, "pattern"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"$ref": "http://127.0.0.1:1/schema.json"}, r"\$ref"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"name": "a", "schema": {"type": "object"}}, "under 'schema'"),
        ({"type": "thing"}, "type"),
        ("object", "must be a JSON Schema"),
        ({"const": float("nan")}, "not JSON"),
        ({"description": "a" * 2**20}, "characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(model, schema, keyword):
    with pytest.raises(ValueError, match=keyword):
        model("plain").respond(ASKED, schema=schema, stream=True)


def test_the_chat_command(tmp_path, capsys):
    save_language_model(tmp_path)
    (path := tmp_path / "s.json").write_text(json.dumps(Verdict.model_json_schema()), "utf-8-sig")
    command = ["chat", str(tmp_path), "--prompt", "a", "--schema", str(path)]
    assert main(command) == 0
    Verdict.model_validate_json(capsys.readouterr().out)
    assert main([*command, "--max-new-tokens", "5"]) == 1
    path.write_text("{")
    assert main(command) == 1 and "s.json" in capsys.readouterr().err


def test_only_listed_keys_are_written_where_that_rules_out_no_needed_one(model):
    inner = {"type": "object", "properties": {"a": {"const": "ö"}}}
    decoder = model("plain", '{"k": {"a": "ö", "b": 2}, "more": "\\u00f6"}')
    assert decoder.chat(ASKED, schema=inner | {"properties": {"k": inner}}) == '{"k": {"a": "ö"}}'
    joined = {"properties": {"k": {"allOf": [inner, {"required": ["b"]}]}}, "required": ["more"]}
    assert json.loads(decoder.chat(ASKED, schema=joined)) == {"k": {"a": "ö", "b": 2}, "more": "ö"}
