"""The schemas of `structured.py`, and a tokenizer for its models that have none."""

import string
from itertools import product
from random import Random
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

EOS = "<|end_of_text|>"
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def _record(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list(items: object, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


_TEXT, _FLAG, _DATE = {"type": "string"}, {"type": "boolean"}, {"type": "string", "format": "date"}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 9999}
_ADDRESS = _record(street=_TEXT, city=_TEXT, postcode={"type": "string", "pattern": "^[0-9]{5}$"})
SCHEMAS = {
    "person": _record(name=_TEXT, born=_DATE, address=_ADDRESS, employed=_FLAG, skills=_list(_TEXT, 4)),
    "invoice": _record(
        customer=_TEXT,
        due=_DATE,
        currency={"enum": ["EUR", "JPY", "USD"]},
        lines=_list(_record(item=_TEXT, quantity=_COUNT, cents=_COUNT), 4),
        paid=_FLAG,
    ),
    "review": _record(
        title={"type": "string", "maxLength": 120},
        sentiment={"enum": ["positive", "neutral", "negative"]},
        stars={"type": "integer", "minimum": 1, "maximum": 5},
        pros=_list(_TEXT, 3),
        cons=_list(_TEXT, 3),
        summary=_TEXT,
    ),
    "plan": _record(
        goal=_TEXT,
        steps=_list(_record(tool={"enum": ["search", "read_file", "run"]}, argument=_TEXT, reason=_TEXT), 3),
        deadline={"anyOf": [_DATE, {"type": "null"}]},
    ),
}


def make_tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE of made-up words, with numbers, runs of punctuation and other scripts. EOS is its last token."""
    random, spell = Random(0), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []

    def add(text: str) -> None:
        [(spelled, _)] = spell.pre_tokenize_str(text)
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in vocabulary and len(vocabulary) < size - 1:
                vocabulary[spelled[:end]] = len(vocabulary)
                merges.append((spelled[: end - 1], spelled[end - 1]))

    for text in ['":"', '","', '":["', '":{"', '"],"', '"},{"', '"}]', " " * 64, "\n" * 8, "\t" * 8]:
        add(text)
    for digits in product(string.digits, repeat=3):
        add("".join(digits))
    while len(vocabulary) < size // 20:
        add("".join(random.choices(string.punctuation + " \n", k=random.randint(2, 3))))
    letters = "eeeeetttaaaoooiiinnnsssrrrhhllddcumfpgwybvk"
    scripts = [letters] * 8 + ["оеаинтсрвлкмдп", "".join(map(chr, range(0x4E00, 0x5000)))]
    while len(vocabulary) < size - 1:
        word = "".join(random.choices(random.choice(scripts), k=random.randint(2, 8)))
        add(random.choice(["", " ", " ", "_"]) + (word.title() if random.random() < 0.2 else word))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), spell])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    return tokenizer
