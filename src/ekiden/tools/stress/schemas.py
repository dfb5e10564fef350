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
        if is_whole or not _begins_an_object(text):
            raise EkidenError(f"its text {text!r:.200} is not a JSON object: {error}") from None


def _begins_an_object(text: str) -> bool:
    try:
        # msgspec takes a number that is cut short for a malformed one.
        msgspec.json.decode(text.rstrip("-+.eE"))
    except msgspec.DecodeError as error:
        return "truncated" in str(error) and text.lstrip().startswith("{")
    return False
