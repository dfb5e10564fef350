import json

from tests.support import backends
from tests.support.driver import drive, random_tokens, request
from tests.support.grammars import EOS, from_schema, save_model_with_tokenizer


def test_output_follows_a_schema(tmp_path):
    grammar = from_schema({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3})
    cases = [{"stop_token_ids": (EOS,)}, {}, {"stop_token_ids": (EOS,), "min_tokens": 50, "logprobs": 2}]
    with drive(save_model_with_tokenizer(tmp_path), **backends.REFERENCE) as driver:
        for output in driver.run([request(random_tokens(0, 9), max_tokens=60, grammar=grammar, **c) for c in cases]):
            assert output.reason == "stop"
            assert [type(item) for item in json.loads(driver.text(output))] == [bool] * 3
