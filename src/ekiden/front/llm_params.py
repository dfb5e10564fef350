"""The `SamplingParams` of Python programs: a request's fields, and those that TensorRT-LLM has only in Python."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ekiden.core.errors import RequestError
from ekiden.front import params

_LACKING = {
    "use_beam_search": "beam search",
    "return_context_logits": "returning logits",
    "return_generation_logits": "returning logits",
    "logits_processor": "running your own code in the worker",
    "bad": "banned words",
    "bad_token_ids": "banned words",
    "no_repeat_ngram_size": "banned n-grams",
    "truncate_prompt_tokens": "cutting prompts",
}


class SamplingParams(params.SamplingParams, kw_only=True):
    """How to generate. With `temperature`, `top_p` and `top_k` all unset, decoding is greedy.

    Values are checked when a request is made.
    """

    add_special_tokens: bool = True  # to a prompt of text
    end_id: int | None = None  # one more EOS token; -1 is `ignore_eos`
    pad_id: int | None = None  # nothing is ever padded
    best_of: int | None = None  # must equal `n`
    # Taken only while they are off.
    use_beam_search: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    logits_processor: Any = None
    bad: Any = None
    bad_token_ids: Any = None
    no_repeat_ngram_size: int | None = None
    truncate_prompt_tokens: int | None = None


def as_params(given: object) -> SamplingParams:
    if not isinstance(given, params.SamplingParams | None):
        raise RequestError(f"expected SamplingParams, got {type(given).__name__}", "sampling_params")
    return SamplingParams(**structs.asdict(given)) if given else SamplingParams()


def to_request(given: SamplingParams, defaults: Mapping[str, Any]) -> params.SamplingParams:
    """Check the values. `defaults` stand in for those that are None."""
    values = structs.asdict(given)
    for name, feature in _LACKING.items():
        if values[name]:
            raise params.lacking(name, feature)
    if given.best_of not in (None, given.n):
        raise params.lacking("best_of", "choosing among outputs")
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(values[name], bool):
            values[name] = 1 if values[name] else None
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    checked = params.parse_params({name: values[name] for name in params.SamplingParams.__struct_fields__})
    if not isinstance(given.end_id, int | None):
        raise RequestError("'end_id' must be a token id", "end_id")
    if given.end_id == -1:
        checked.ignore_eos = True
    elif given.end_id is not None and not checked.ignore_eos:
        checked.stop_token_ids = [*(checked.stop_token_ids or ()), given.end_id]
    return checked
