"""Made-up JSON Schemas, for tests and for a benchmark."""

import random

_TEXTS = ["a", "ab", "1", "null", "it's", 'say "hi"', "日本", "x\ny", ""]
_KEYS = ["name", "n", "items", "a_b", "x-y", "two words", "é"]


def made_up(seed, kind=None):
    draw = random.Random(seed)
    schema = _schema(draw, 2, kind)
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/maybe"}}}
    maybe = {"anyOf": [{"type": "null"}, node | {"additionalProperties": False}]}
    return schema | {"$defs": {"maybe": maybe}}


def _schema(draw, depth, kind=None):
    leaves = ["string", "integer", "number", "boolean", "enum", "pattern", "nullable", "reference"]
    kind = kind or draw.choice(leaves + ["object", "object", "array", "anyOf"] * (2 * depth))
    least = draw.randint(-50, 50)
    match kind:
        case "string":
            return {"type": kind, "minLength": draw.randint(0, 2), "maxLength": draw.randint(2, 9)}
        case "integer" | "number":
            return {"type": kind, "minimum": least, "maximum": least + draw.randint(1, 999)}
        case "boolean":
            return {"type": kind}
        case "enum":
            return {"enum": draw.sample([*_TEXTS, 7, 2.5, None, [1, "a"], {"k": False}], 3)}
        case "pattern":
            patterns = {"pattern": "^[A-C]{2}-[0-9]{1,3}$"}, {"format": "uuid"}, {"format": "ipv4"}
            return {"type": "string"} | draw.choice(patterns)
        case "nullable":
            return {"type": ["integer", "null"], "minimum": 0, "maximum": 20}
        case "reference":
            return {"$ref": "#/$defs/maybe"}
        case "array":
            counts = draw.choice([{}, {"minItems": 1, "maxItems": 3}])
            return {"type": kind, "items": _schema(draw, depth - 1)} | counts
        case "anyOf":
            return {"anyOf": [_schema(draw, depth - 1) for _ in range(2)]}
    keys = draw.sample(_KEYS, draw.randint(1, 4))
    return {
        "type": "object",
        "properties": {key: _schema(draw, depth - 1) for key in keys},
        "required": keys[draw.randint(0, len(keys)) :],
        "additionalProperties": False,
    }
