"""`LLM`, the Python API."""

import gc
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import repeat
from numbers import Integral
from typing import Any, Self, overload

from msgspec import structs

from ekiden.core.cluster_config import FleetOptions, split_options
from ekiden.core.errors import RequestError
from ekiden.core.messages import DEFAULT_PRIORITY
from ekiden.front.background import BackgroundFront
from ekiden.front.chat.conversation import Conversation
from ekiden.front.choice import Choice
from ekiden.front.files import ModelFiles
from ekiden.front.fleet import Fleet
from ekiden.front.llm_params import SamplingParams, as_params, to_request
from ekiden.front.model import load_model
from ekiden.front.params import ConversationParams, Scheduling, convert
from ekiden.front.params import SamplingParams as RequestParams
from ekiden.front.prepare import Prompt, encode_chat, encode_prompt
from ekiden.front.progress import ProgressBar
from ekiden.front.results import RequestOutput
from ekiden.front.status import cluster_info
from ekiden.front.text.tokenizer import TOKENIZER_FILES

PromptInput = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = RequestParams | Sequence[RequestParams] | None
Encoder = Callable[[Any, SamplingParams], Prompt]
ConversationInput = ConversationParams | Mapping[str, Any] | None

_BAR_INTERVAL_SEC = 0.25


class LLM:
    """A model running in one or more worker processes. `options` are the keys of a worker's YAML file."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        fleet_options, checked = split_options(options, FleetOptions)
        with ExitStack() as on_failure:
            fleet = on_failure.enter_context(Fleet(fleet_options.roles(), fleet_options))
            self._model = load_model(os.fspath(model), checked, fleet.load)
            self._background = BackgroundFront(self._model, fleet)
            on_failure.callback(self._background.close)
            self._background.start()
            on_failure.pop_all()
        self.spec = self._model.spec
        weakref.finalize(self, self._background.close)  # also runs when the interpreter exits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the workers. Requests in flight fail with `WorkerError`."""
        self._background.close()

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own, for the program's use. Ekiden does not use it, and loading it imports torch."""
        if self._model.tokenizer is None:
            return None
        from transformers import AutoTokenizer

        options = self._model.options
        files = ModelFiles(options.tokenizer or self._model.source, None if options.tokenizer else options.revision)
        loaded = AutoTokenizer.from_pretrained(files.fetch(TOKENIZER_FILES), trust_remote_code=False)
        loaded.chat_template = self._model.tokenizer.template.source(with_tools=False)
        return loaded

    def cluster_info(self) -> dict[str, Any]:
        return cluster_info(self._background.front)

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return SamplingParams(**self._model.sampling_defaults)

    @overload
    def generate(
        self, inputs: PromptInput, sampling_params: Params = ..., use_tqdm: bool = ..., **keywords: Any
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, inputs: Sequence[PromptInput], sampling_params: Params = ..., use_tqdm: bool = ..., **keywords: Any
    ) -> list[RequestOutput]: ...

    def generate(  # type: ignore[misc]
        self,
        inputs: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: float | Sequence[float] = DEFAULT_PRIORITY,
        cache_salt: str | Sequence[str | None] | None = None,
        conversation_params: ConversationInput | Sequence[ConversationInput] = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Complete one prompt, or a list of them. The other arguments take one value, or a list with one a prompt."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        single = not isinstance(inputs, list | tuple) or (len(inputs) > 0 and isinstance(inputs[0], Integral))
        scheduling = (priority, cache_salt, conversation_params)
        results = self._run([inputs] if single else inputs, self._encode, sampling_params, scheduling, use_tqdm)
        return results[0] if single else results

    def generate_async(
        self,
        inputs: PromptInput,
        sampling_params: RequestParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
        conversation_params: ConversationInput = None,
    ) -> RequestOutput:
        """Start one prompt and return at once."""
        scheduling = (priority, cache_salt, conversation_params)
        return self._start(inputs, self._encode, sampling_params, scheduling, streaming)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: float | Sequence[float] = DEFAULT_PRIORITY,
        cache_salt: str | Sequence[str | None] | None = None,
        conversation_params: ConversationInput | Sequence[ConversationInput] = None,
        **template_options: Any,
    ) -> Any:
        """Like `generate`, for one conversation or a list of them.

        `template_options` are those of a chat request: `tools`, `tool_choice`, `parallel_tool_calls`,
        `reasoning_effort`, `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
        """
        single = not (messages and isinstance(messages[0], list | tuple))
        encode, scheduling = partial(self._encode_chat, template_options), (priority, cache_salt, conversation_params)
        results = self._run([messages] if single else messages, encode, sampling_params, scheduling, use_tqdm)
        return results[0] if single else results

    def chat_async(
        self,
        messages: Messages,
        sampling_params: RequestParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
        conversation_params: ConversationInput = None,
        **template_options: Any,
    ) -> RequestOutput:
        """Like `generate_async`, for a conversation."""
        encode, scheduling = partial(self._encode_chat, template_options), (priority, cache_salt, conversation_params)
        return self._start(messages, encode, sampling_params, scheduling, streaming)

    def _encode(self, prompt: Any, params: SamplingParams) -> Prompt:
        if isinstance(prompt, Mapping):
            if not prompt or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
                raise RequestError(f"a prompt takes 'prompt' or 'prompt_token_ids', not {list(prompt)}", "prompt")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        return encode_prompt(self._model, prompt, bool(params.add_special_tokens))

    def _encode_chat(self, template_options: dict[str, Any], messages: Any, _: SamplingParams) -> Prompt:
        return encode_chat(self._model, convert({"messages": messages, **template_options}, Conversation))

    def _check_params(self, given: Any) -> tuple[SamplingParams, RequestParams]:
        model, params = self._model, as_params(given)
        return params, to_request(params, model.sampling_defaults if model.options.generation_config == "auto" else {})

    def _prepare(
        self, prompt: Prompt, params: RequestParams, scheduling: Scheduling, streaming: bool
    ) -> tuple[RequestOutput, list[Choice]]:
        choices = self._background.front.prepare(prompt, params, scheduling, streaming)
        return RequestOutput(self._background, prompt, choices, streaming), choices

    def _start(
        self, prompt: Any, encode: Encoder, params: Any, scheduling: Sequence[Any], streaming: bool
    ) -> RequestOutput:
        given, checked = self._check_params(params)
        result, choices = self._prepare(encode(prompt, given), checked, _parse_scheduling(*scheduling), streaming)
        self._background.submit(choices)
        return result

    def _run(
        self, prompts: Sequence[Any], encode: Encoder, params: Any, scheduling: Sequence[Any], show_bar: bool
    ) -> list[RequestOutput]:
        named = dict(zip(Scheduling.__struct_fields__, scheduling, strict=True))
        all_params = _one_each(self._check_params, {"sampling_params": params}, len(prompts))
        rows = zip(prompts, all_params, _one_each(_parse_scheduling, named, len(prompts)), strict=True)
        results: list[RequestOutput] = []
        choices: list[Choice] = []
        try:
            with _collector_paused():
                for prompt, (given, checked), place in rows:
                    result, own = self._prepare(encode(prompt, given), checked, place, streaming=False)
                    results.append(result)
                    choices += own
                self._background.submit(choices)
                self._background.wait_until_sent()
            _wait_for_all(results, choices, show_bar)
        except BaseException:  # Ctrl-C included
            self._background.cancel(choices)
            raise
        return results


def _parse_scheduling(priority: Any, cache_salt: Any, conversation: Any) -> Scheduling:
    conversation = structs.asdict(conversation) if isinstance(conversation, ConversationParams) else conversation
    values = {"priority": priority, "cache_salt": cache_salt or "", "conversation_params": conversation or {}}
    return convert(values, Scheduling)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large batch makes no garbage, but would set off collections while the device waits for work."""
    if not gc.isenabled():  # perhaps by another thread's batch, which may be turning it on again at this moment
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def _one_each[T](check: Callable[..., T], arguments: dict[str, Any], count: int) -> list[T]:
    """Each argument is one value, or a list with one a prompt. What all prompts share is checked only once."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list | tuple)}
    for name, values in lists.items():
        if len(values) != count:
            raise RequestError(f"'{name}' has {len(values)} entries for {count} prompts", name)
    if not lists:
        return [check(*arguments.values())] * count
    return list(map(check, *(lists.get(name, repeat(value)) for name, value in arguments.items())))


def _wait_for_all(results: list[RequestOutput], choices: list[Choice], show_bar: bool) -> None:
    with ProgressBar(show_bar) as bar:
        waited_for = 0
        redraw_at = time.monotonic()
        while waited_for < len(results):
            try:
                results[waited_for].result(redraw_at - time.monotonic() if bar.enabled else None)
                waited_for += 1
            except TimeoutError:
                tokens = sum(len(choice.tokens) for choice in choices)
                bar.update(f"Generated {tokens} tokens", sum(result.finished for result in results), len(results))
                redraw_at = time.monotonic() + _BAR_INTERVAL_SEC
