"""`LLM`, the Python API."""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self, overload

from msgspec import structs

from ekiden.core.config import parse_options
from ekiden.core.errors import RequestError
from ekiden.core.messages import DEFAULT_PRIORITY
from ekiden.front.background import BackgroundFront
from ekiden.front.choice import Choice
from ekiden.front.launch import WorkerProcess
from ekiden.front.model import load_model
from ekiden.front.params import SamplingParams, Scheduling, convert, parse_params
from ekiden.front.prepare import Prompt, encode_chat, encode_prompt
from ekiden.front.progress import ProgressBar
from ekiden.front.results import RequestOutput
from ekiden.front.text.template import Conversation

PromptInput = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_BAR_INTERVAL_SEC = 0.25


class LLM:
    """A model running in a worker process. `options` are the keys of a worker's YAML file."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        checked = parse_options({k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()})
        with ExitStack() as on_failure:
            worker = on_failure.enter_context(WorkerProcess())
            self._model = load_model(os.fspath(model), checked, worker)
            worker.wait_ready()
            self._background = BackgroundFront(self._model, worker)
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
        """End the worker. Requests in flight fail with `WorkerError`."""
        self._background.close()

    def cluster_info(self) -> dict[str, Any]:
        return self._background.front.cluster_info()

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
    ) -> RequestOutput | list[RequestOutput]:
        """Complete one prompt, or a list of them. The other arguments take one value, or a list with one a prompt."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        single = not isinstance(inputs, list | tuple) or (len(inputs) > 0 and isinstance(inputs[0], Integral))
        prompts = [self._encode(prompt) for prompt in ([inputs] if single else inputs)]
        results = self._run(prompts, sampling_params, priority, cache_salt, use_tqdm)
        return results[0] if single else results

    def generate_async(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        """Start one prompt and return at once."""
        return self._start(self._encode(inputs), sampling_params, priority, cache_salt, streaming)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: float | Sequence[float] = DEFAULT_PRIORITY,
        cache_salt: str | Sequence[str | None] | None = None,
        **template_options: Any,
    ) -> Any:
        """Like `generate`, for one conversation or a list of them.

        `template_options` are `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
        """
        single = not (messages and isinstance(messages[0], list | tuple))
        prompts = [self._encode_chat(one, template_options) for one in ([messages] if single else messages)]
        results = self._run(prompts, sampling_params, priority, cache_salt, use_tqdm)
        return results[0] if single else results

    def chat_async(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        priority: float = DEFAULT_PRIORITY,
        cache_salt: str | None = None,
        **template_options: Any,
    ) -> RequestOutput:
        """Like `generate_async`, for a conversation."""
        prompt = self._encode_chat(messages, template_options)
        return self._start(prompt, sampling_params, priority, cache_salt, streaming)

    def _encode(self, prompt: Any) -> Prompt:
        if isinstance(prompt, Mapping):
            if not prompt or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
                raise RequestError(f"a prompt takes 'prompt' or 'prompt_token_ids', not {list(prompt)}", "prompt")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        return encode_prompt(self._model, prompt)

    def _encode_chat(self, messages: Any, template_options: dict[str, Any]) -> Prompt:
        return encode_chat(self._model, convert({"messages": messages, **template_options}, Conversation))

    def _prepare(
        self, prompt: Prompt, params: Any, priority: Any, cache_salt: Any, streaming: bool
    ) -> tuple[RequestOutput, list[Choice]]:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"expected SamplingParams, got {type(params).__name__}", "sampling_params")
        params = parse_params(structs.asdict(params) if params else {})
        scheduling = convert({"priority": priority, "cache_salt": cache_salt or ""}, Scheduling)
        choices = self._background.front.prepare(prompt, params, scheduling, streaming)
        return RequestOutput(self._background, prompt, choices, streaming), choices

    def _start(self, prompt: Prompt, params: Any, priority: Any, cache_salt: Any, streaming: bool) -> RequestOutput:
        result, choices = self._prepare(prompt, params, priority, cache_salt, streaming)
        self._background.submit(choices)
        return result

    def _run(self, prompts: list[Prompt], params: Any, priority: Any, salt: Any, show_bar: bool) -> list[RequestOutput]:
        rows = zip(
            prompts,
            _one_each("sampling_params", params, len(prompts)),
            _one_each("priority", priority, len(prompts)),
            _one_each("cache_salt", salt, len(prompts)),
            strict=True,
        )
        prepared = [self._prepare(*row, streaming=False) for row in rows]
        results = [result for result, _ in prepared]
        choices = [choice for _, own in prepared for choice in own]
        try:
            self._background.submit(choices)
            _wait_for_all(results, choices, show_bar)
        except BaseException:  # Ctrl-C included
            self._background.cancel(choices)
            raise
        return results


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
