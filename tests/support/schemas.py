"""Seeded JSON schemas of many shapes. Most values are bounded, since a random model closes little by itself."""

import random

_NAMES = ["id", "name", "é", "a b", 'say "so"', "x_1", "日本", "tags", "next", "", "a/b"]
_PATTERNS = ["^[A-Z]{2}-[0-9]{3}$", "^(ab|cd){1,3}$", "^[a-f0-9]{4}$", "^é?[x-z]{0,4}$"]


def random_schema(seed):
    rng = random.Random(seed)
    link = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}
    node = {"type": "object", "properties": {"value": _leaf(rng), "next": link}, "additionalProperties": False}
    return {**_value(rng, depth=seed % 4), "$defs": {"node": node}}


def _value(rng, depth):
    if not depth:
        return _leaf(rng)

    def some(least=1):
        return [_value(rng, rng.randrange(depth)) for _ in range(rng.randint(least, 3))]

    match rng.randrange(8):
        case 0:
            return {"type": "array", "items": some()[0], "minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 4)}
        case 1:
            return {"type": "array", "prefixItems": some(), "items": False, "minItems": 1}
        case 2:
            return {"anyOf": some(2)}
        case 3:
            return {"$ref": "#/$defs/node"}
    properties = dict(zip(rng.sample(_NAMES, 3), some(), strict=False))
    required = [name for name in properties if rng.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _leaf(rng):
    low = rng.randint(-300, 300)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["null", "boolean"]},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 900)},
            {"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 500, "multipleOf": rng.randint(2, 9)},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2.5},
            {"type": "string"},
            {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 12)},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(["uuid", "ipv4"])},
            {"enum": rng.sample([*_NAMES, 1.5, None, True, [1], {"a": "\n"}], 4)},
            {"const": rng.choice(_NAMES)},
            {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 20}]},
        ]
    )
