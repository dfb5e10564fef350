"""`LLM`, the Python API."""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self, overload

from msgspec import structs

from ekiden.core.cluster_config import Layout, split_options
from ekiden.core.errors import RequestError
from ekiden.core.messages import DEFAULT_PRIORITY
from ekiden.front.background import BackgroundFront
from ekiden.front.choice import Choice
from ekiden.front.fleet import Fleet
from ekiden.front.model import load_model
from ekiden.front.params import ConversationParams, SamplingParams, Scheduling, convert, parse_params
from ekiden.front.prepare import Prompt, encode_chat, encode_prompt
from ekiden.front.progress import ProgressBar
from ekiden.front.results import RequestOutput
from ekiden.front.status import cluster_info
from ekiden.front.text.template import Conversation

PromptInput = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
ConversationInput = ConversationParams | Mapping[str, Any] | None

_BAR_INTERVAL_SEC = 0.25


class LLM:
    """A model running in one or more worker processes. `options` are the keys of a worker's YAML file."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        given = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.items()}
        layout, checked = split_options(given, Layout)
        with ExitStack() as on_failure:
            fleet = on_failure.enter_context(Fleet(layout.roles(), layout))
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
        prompts = [self._encode(prompt) for prompt in ([inputs] if single else inputs)]
        results = self._run(prompts, sampling_params, (priority, cache_salt, conversation_params), use_tqdm)
        return results[0] if single else results

    def generate_async(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
        conversation_params: ConversationInput = None,
    ) -> RequestOutput:
        """Start one prompt and return at once."""
        return self._start(
            self._encode(inputs), sampling_params, (priority, cache_salt, conversation_params), streaming
        )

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

        `template_options` are `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
        """
        single = not (messages and isinstance(messages[0], list | tuple))
        prompts = [self._encode_chat(one, template_options) for one in ([messages] if single else messages)]
        results = self._run(prompts, sampling_params, (priority, cache_salt, conversation_params), use_tqdm)
        return results[0] if single else results

    def chat_async(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
        conversation_params: ConversationInput = None,
        **template_options: Any,
    ) -> RequestOutput:
        """Like `generate_async`, for a conversation."""
        prompt = self._encode_chat(messages, template_options)
        return self._start(prompt, sampling_params, (priority, cache_salt, conversation_params), streaming)

    def _encode(self, prompt: Any) -> Prompt:
        if isinstance(prompt, Mapping):
            if not prompt or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
                raise RequestError(f"a prompt takes 'prompt' or 'prompt_token_ids', not {list(prompt)}", "prompt")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        return encode_prompt(self._model, prompt)

    def _encode_chat(self, messages: Any, template_options: dict[str, Any]) -> Prompt:
        return encode_chat(self._model, convert({"messages": messages, **template_options}, Conversation))

    def _prepare(
        self, prompt: Prompt, params: Any, scheduling: Sequence[Any], streaming: bool
    ) -> tuple[RequestOutput, list[Choice]]:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"expected SamplingParams, got {type(params).__name__}", "sampling_params")
        params = parse_params(structs.asdict(params) if params else {})
        choices = self._background.front.prepare(prompt, params, _parse_scheduling(*scheduling), streaming)
        return RequestOutput(self._background, prompt, choices, streaming), choices

    def _start(self, prompt: Prompt, params: Any, scheduling: Sequence[Any], streaming: bool) -> RequestOutput:
        result, choices = self._prepare(prompt, params, scheduling, streaming)
        self._background.submit(choices)
        return result

    def _run(
        self, prompts: list[Prompt], params: Any, scheduling: Sequence[Any], show_bar: bool
    ) -> list[RequestOutput]:
        named = zip(("sampling_params", *Scheduling.__struct_fields__), (params, *scheduling), strict=True)
        rows = zip(prompts, *(_one_each(name, value, len(prompts)) for name, value in named), strict=True)
        prepared = [self._prepare(row[0], row[1], row[2:], streaming=False) for row in rows]
        results = [result for result, _ in prepared]
        choices = [choice for _, own in prepared for choice in own]
        try:
            self._background.submit(choices)
            _wait_for_all(results, choices, show_bar)
        except BaseException:  # Ctrl-C included
            self._background.cancel(choices)
            raise
        return results


def _parse_scheduling(priority: Any, cache_salt: Any, conversation: Any) -> Scheduling:
    conversation = structs.asdict(conversation) if isinstance(conversation, ConversationParams) else conversation
    values = {"priority": priority, "cache_salt": cache_salt or "", "conversation_params": conversation or {}}
    return convert(values, Scheduling)


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"'{name}' has {len(value)} entries for {count} prompts", name)
    return value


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
