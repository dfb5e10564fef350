"""What a user asked for, checked and resolved into choices that are ready to submit. Any thread may do this."""

import hashlib
import itertools
import operator
import os
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import structs

from ekiden.core.errors import RequestError
from ekiden.core.messages import Sampling, Submit, WorkerInfo
from ekiden.front.chat.conversation import Conversation
from ekiden.front.chat.form import Form
from ekiden.front.choice import Choice
from ekiden.front.grammar.builder import Builder, Draft
from ekiden.front.grammar.guides import guide
from ekiden.front.grammar.screen import screen
from ekiden.front.model import Model
from ekiden.front.params import SamplingParams, Scheduling
from ekiden.front.text.tokenizer import Tokenizer

# Below these, sampling is greedy in all but rounding, and float32 would overflow or underflow.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-9
_HUGE_TEXT_TOKENS = 2**17

_ids = itertools.count()
# Asking the system would drop the GIL for a moment each time, and a thread that does so is never made to yield it.
# The front's thread could then send nothing until a whole burst of requests had been made.
_seeds = random.Random()
os.register_at_fork(after_in_child=_seeds.seed)


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    form: Form | None = None  # of the reply to a chat


def encode_prompt(model: Model, prompt: Any, add_special_tokens: bool = True) -> Prompt:
    """`prompt` is text, or a sequence of token ids."""
    if isinstance(prompt, str):
        tokenizer = model.need_tokenizer("prompt")
        _refuse_huge_text(tokenizer, prompt, model.spec.context_length)
        return Prompt(prompt, tokenizer.encode(prompt, add_special_tokens))
    try:
        return Prompt(None, list(map(operator.index, prompt)))
    except TypeError:
        raise RequestError("a prompt must be text or a list of token ids", "prompt") from None


def encode_chat(model: Model, conversation: Conversation) -> Prompt:
    model.need_tokenizer("messages")
    assert model.dialect
    text, form = model.dialect.write(conversation)
    return encode_prompt(model, text, conversation.add_special_tokens)._replace(form=form)


def draft_grammar(model: Model, prompt: Prompt, params: SamplingParams, param: str = "guided_decoding") -> Draft | None:
    """`param` is the field that the guide came from."""
    form = prompt.form
    asked = None if form and form.must_call else params.guided_decoding  # a reply that is all calls has no answer
    if not (asked or (form and form.constrains_calls)):
        return None
    builder = Builder(model.need_tokenizer(param), param if asked else "tools")
    answer = guide(builder, asked) if asked else ""
    return builder.finish(form.express(builder, answer) if form else answer)


def make_choices(
    model: Model,
    workers: Sequence[WorkerInfo],
    prompt: Prompt,
    params: SamplingParams,
    scheduling: Scheduling,
    streaming: bool,
    draft: Draft | None,
) -> list[Choice]:
    """The `n` choices of one prompt. `params` come from `parse_params`. With a draft, they must be `constrain`ed."""
    tokens = prompt.tokens
    if not tokens:
        raise RequestError("the prompt is empty", "prompt")
    room = _room(len(tokens), params.max_tokens, workers)
    check_token_ids(model, tokens, "prompt")
    sampling = _resolve(model, params, room)
    conversation = scheduling.conversation_params.conversation_id
    choices = []
    for index in range(params.n):
        seeded = structs.replace(sampling, seed=_derive_seed(sampling.seed, index)) if index else sampling
        submit = Submit(next(_ids), tokens, len(tokens), seeded, scheduling.priority, scheduling.cache_salt)
        choices.append(Choice(submit, params, model.tokenizer, streaming, conversation, draft, prompt.form))
    return choices


def constrain(choices: Sequence[Choice]) -> None:
    """Give the choices of one request their grammar. It blocks unless their draft `is_screened`."""
    if draft := choices[0].draft:
        grammar = screen(draft, choices[0].submit.cache_salt)
        for choice in choices:
            choice.submit.sampling = structs.replace(choice.submit.sampling, grammar=grammar)


def check_token_ids(model: Model, tokens: Sequence[int], param: str) -> None:
    size = model.spec.vocab_size
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < size:
            raise RequestError(f"'{param}' holds token id {token}; the model's ids run from 0 to {size - 1}", param)


def _refuse_huge_text(tokenizer: Tokenizer, text: str, context_length: int) -> None:
    """Tokenizing megabytes takes seconds and gigabytes, so a hopeless text is recognized by its beginning."""
    most_tokens = max(_HUGE_TEXT_TOKENS, 2 * context_length)
    chars = 2 * most_tokens
    while chars < len(text):
        if len(tokenizer.encode(text[:chars], add_special_tokens=False)) > most_tokens:
            problem = f"it has over {most_tokens} tokens, but the model's context holds {context_length}"
            raise RequestError(f"the prompt is too long: {problem}", "prompt")
        chars *= 2


def _room(length: int, max_tokens: int | None, workers: Sequence[WorkerInfo]) -> int:
    """The most tokens that the reply may have. It is settled here, so that it cannot depend on the worker chosen."""
    needed = length + (max_tokens != 0)
    fitting = [one for one in workers if needed <= one.max_seq_len and length <= one.max_prompt_len]
    if not fitting:
        raise _too_long(length, needed, max(workers, key=lambda one: one.max_seq_len))
    sizes = [one.max_seq_len for one in fitting if one.role != "context"] or [one.max_seq_len for one in fitting]
    # An open-ended reply takes what all of them can hold, or the largest worker would get every one.
    return (min(sizes) if max_tokens is None else max(sizes)) - length


def _too_long(length: int, needed: int, limits: WorkerInfo) -> RequestError:
    if needed > limits.context_length:
        cause = f"the model's context holds {limits.context_length}"
    elif needed > limits.max_seq_len:
        cause = f"the KV pool holds {limits.max_seq_len} (see kv_cache_config)"
    else:
        cause = f"chunked prefill is off and one step holds {limits.max_prompt_len} (see max_num_tokens)"
    reply = " and the reply needs at least 1" if length <= limits.max_prompt_len else ""
    return RequestError(f"the prompt is too long: it has {length} tokens{reply}, but {cause}", "prompt")


def _resolve(model: Model, params: SamplingParams, room: int) -> Sampling:
    stop_token_ids, logit_bias = params.stop_token_ids or [], params.logit_bias or {}
    check_token_ids(model, stop_token_ids, "stop_token_ids")
    check_token_ids(model, list(logit_bias), "logit_bias")
    if params.stop:
        model.need_tokenizer("stop")
    max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
    top_p = 1.0 if params.top_p is None else params.top_p
    temperature = params.temperature
    if temperature is None:
        temperature = 0.0 if params.top_p is None and params.top_k is None else 1.0
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=min(params.min_tokens or 0, max_tokens),
        stop_token_ids=tuple(sorted({*stop_token_ids, *(() if params.ignore_eos else model.eos_token_ids)})),
        seed=_seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
        temperature=temperature if temperature >= _MIN_TEMPERATURE else 0.0,
        top_k=params.top_k if params.top_k and 0 < params.top_k < model.spec.vocab_size else 0,
        top_p=max(top_p, _MIN_TOP_P),
        min_p=params.min_p or 0.0,
        repetition_penalty=params.repetition_penalty or 1.0,
        presence_penalty=params.presence_penalty or 0.0,
        frequency_penalty=params.frequency_penalty or 0.0,
        logit_bias=tuple(logit_bias.items()),
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )


def _derive_seed(seed: int, index: int) -> int:
    # With `seed + index`, requests with neighbouring seeds would share choices.
    return int.from_bytes(hashlib.blake2b(f"{seed},{index}".encode(), digest_size=8).digest())
