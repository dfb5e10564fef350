"""What each POST route makes of its body. Nothing here touches the event loop, so long bodies can go to a thread."""

from functools import cached_property
from pathlib import PurePath

from msgspec import structs

from ekiden.core.errors import RequestError
from ekiden.front.chat.conversation import Conversation
from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.http.bodies import (
    Body,
    CompletionFields,
    Delivery,
    DetokenizeFields,
    DisaggregatedParams,
    RelayFields,
    TokenizeFields,
)
from ekiden.front.http.errors import UnknownModelError
from ekiden.front.http.logprobs import Spellings
from ekiden.front.http.relay import PARAM, Relay
from ekiden.front.http.replies import ChatReply, CompletionReply, Json, Reply
from ekiden.front.model import Model
from ekiden.front.params import SamplingParams, Scheduling
from ekiden.front.prepare import Prompt, check_token_ids, draft_grammar, encode_chat, encode_prompt, make_choices

# All count each prompt `n` times.
MAX_CHOICES = 4096
MAX_PROMPT_TOKENS = 2**24
MAX_TOTAL_GRAMMAR_BYTES = 2**25


class Api:
    def __init__(self, front: Front, relay: Relay | None) -> None:
        self._front, self._relay = front, relay

    @property
    def _model(self) -> Model:
        return self._front.model

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._model.tokenizer)

    def completion(self, raw: bytes) -> Reply:
        body = self._open(raw)
        params = body.take_completion_params(self._model.sampling_defaults)
        fields, delivery, scheduling = body.take(CompletionFields), body.take(Delivery), body.take_scheduling()
        half, params, given = self._take_half(body, params)
        body.refuse_the_rest()
        if len(fields.prompts()) * params.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times 'n' is above {MAX_CHOICES}", "prompt")
        prompts = given or [
            encode_prompt(self._model, prompt, fields.add_special_tokens) for prompt in fields.prompts()
        ]
        scored = params
        if fields.echo and params.logprobs is not None:
            scored = structs.replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
        choices = self._choices(body, prompts, scored, scheduling, delivery)
        echoes = list(map(self._text_of, prompts)) if fields.echo else None
        reply = CompletionReply(self._model.name, self._spellings, choices, params, delivery, echoes=echoes)
        return self._arrange(half, reply)

    def chat(self, raw: bytes) -> Reply:
        body = self._open(raw)
        conversation, params = body.take_chat(self._model.sampling_defaults)
        delivery, scheduling = body.take(Delivery), body.take_scheduling()
        half, params, given = self._take_half(body, params)
        body.refuse_the_rest()
        prompt = encode_chat(self._model, conversation)
        prompt = given[0]._replace(form=prompt.form) if given else prompt
        choices = self._choices(body, [prompt], params, scheduling, delivery)
        return self._arrange(half, ChatReply(self._model.name, self._spellings, choices, params, delivery))

    def tokenize(self, raw: bytes) -> Json:
        body = self._open(raw)
        fields = body.take(Conversation) if "messages" in body else body.take(TokenizeFields)
        body.refuse_the_rest()
        if isinstance(fields, Conversation):
            tokens = encode_chat(self._model, fields).tokens
        else:
            tokens = encode_prompt(self._model, fields.prompt, fields.add_special_tokens).tokens
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._front.max_seq_len}

    def detokenize(self, raw: bytes) -> Json:
        body = self._open(raw)
        fields = body.take(DetokenizeFields)
        body.refuse_the_rest()
        check_token_ids(self._model, fields.tokens, "tokens")
        return {"prompt": self._model.need_tokenizer("tokens").decode(fields.tokens, fields.skip_special_tokens)}

    def _open(self, raw: bytes) -> Body:
        body, name = Body(raw), self._model.name
        if body.model not in (None, "", name) and body.model != PurePath(name).name:
            raise UnknownModelError(f"unknown model {body.model!r:.100}; this server has {name!r}", "model")
        return body

    def _take_half(
        self, body: Body, params: SamplingParams
    ) -> tuple[DisaggregatedParams | None, SamplingParams, list[Prompt]]:
        """Which half of a relayed request this is, if any; its params; and its prompt, if that came as token ids."""
        if PARAM not in body:
            return None, params, []
        half, tokens = structs.astuple(body.take(RelayFields))
        given = [] if tokens is None else [Prompt(None, tokens)]
        if half.request_type == "context_and_generation":
            return None, params, given
        if self._relay is None:
            raise RequestError(f"only a server with --server_role takes '{PARAM}'", PARAM)
        return half, self._relay.seed(half, params), given

    def _arrange(self, half: DisaggregatedParams | None, reply: Reply) -> Reply:
        if half and self._relay:
            self._relay.arrange(half, reply)
        return reply

    def _choices(
        self, body: Body, prompts: list[Prompt], params: SamplingParams, scheduling: Scheduling, delivery: Delivery
    ) -> list[Choice]:
        """They have yet to be `constrain`ed."""
        model, limits = self._model, self._front.limits
        draft = draft_grammar(model, prompts[0], params, body.guide_param)
        choices = []
        for prompt in prompts:
            choices += make_choices(model, limits, prompt, params, scheduling, delivery.stream, draft)
        if draft and len(choices) * len(draft.source) > MAX_TOTAL_GRAMMAR_BYTES:
            raise RequestError(f"the grammars of all choices are above {MAX_TOTAL_GRAMMAR_BYTES} bytes", draft.param)
        if sum(choice.submit.prompt_len for choice in choices) > MAX_PROMPT_TOKENS:
            raise RequestError(f"the tokens of all prompts times 'n' are above {MAX_PROMPT_TOKENS}", "prompt")
        return choices

    def _text_of(self, prompt: Prompt) -> str:
        tokenizer = self._model.tokenizer
        return prompt.text or (tokenizer.decode(prompt.tokens, skip_special_tokens=False) if tokenizer else "")
