"""The schemas of structured requests, and the check of a reply against one."""

from random import Random
from typing import Any

import jsonschema
import msgspec

from ekiden.core.errors import EkidenError

# Short values, so that even a random model often reaches the end.
_FIELDS: dict[str, Any] = {
    "ok": {"type": "boolean"},
    "n": {"type": "integer", "minimum": -9, "maximum": 99},
    "size": {"enum": ["S", "M", "é", None]},
    "id": {"type": "string", "pattern": "^[A-Z][0-9]{2}$"},
    "note": {"type": "string", "maxLength": 8},
    "bits": {"type": "array", "items": {"enum": [0, 1]}, "maxItems": 3},
}


def choose_schema(random: Random) -> dict[str, Any]:
    fields = dict(random.sample(list(_FIELDS.items()), random.randint(1, 2)))
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def check_against(schema: dict[str, Any], text: str, is_whole: bool) -> None:
    """Text that was cut short need only begin an object."""
    try:
        jsonschema.Draft202012Validator(schema).validate(msgspec.json.decode(text))
    except jsonschema.ValidationError as error:
        raise EkidenError(f"its text {text!r:.200} breaks its schema: {error.message:.200}") from None
    except msgspec.DecodeError as error:
        if is_whole or "truncated" not in str(error) or not text.lstrip().startswith("{"):
            raise EkidenError(f"its text {text!r:.200} is not a JSON object: {error}") from None
