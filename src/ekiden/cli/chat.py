"""`ekiden chat`."""

import re
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import TYPE_CHECKING, Annotated, Any, cast

import msgspec
import typer

from ekiden.cli.flags import MODEL_HELP, engine_flags
from ekiden.core.errors import RequestError

if TYPE_CHECKING:
    from ekiden.front.results import RequestOutput

# A terminal would obey these instead of showing them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@engine_flags
def chat(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy; the model's own if not given.")] = None,
    max_tokens: Annotated[int | None, typer.Option("--max_tokens", help="Most tokens in one reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the replies repeatable.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Chat with a model in the terminal."""
    from ekiden.front.llm import LLM
    from ekiden.front.params import parse_params

    given = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    given = {key: value for key, value in given.items() if value is not None}
    parse_params(given)
    for stream in (sys.stdin, sys.stdout):
        cast(TextIOWrapper, stream).reconfigure(errors="replace")  # not every terminal has every character
    opening = [{"role": "system", "content": system}] if system else []
    with LLM(model, **options) as llm:
        params = msgspec.structs.replace(llm.get_default_sampling_params(), **given)
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _show(llm.chat_async(asked, params, streaming=True))
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}", file=sys.stderr)
            else:
                history = [*asked, reply]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401 (gives `input` line editing and history)

        print("/clear forgets the conversation, Ctrl-C stops a reply, Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _show(result: "RequestOutput") -> dict[str, Any]:
    """Reasoning goes to stderr, so that a pipe gets the answer alone."""
    output, reasoning = result.outputs[0], False
    try:
        for _ in result:
            if thought := _CONTROL_CHARACTERS.sub("", output.reasoning_content_diff):
                typer.secho(thought, nl=False, err=True, dim=True)
                reasoning = True
            if reasoning and (output.text_diff or output.finish_reason):
                typer.echo("\n", err=True)
                reasoning = False
            print(_CONTROL_CHARACTERS.sub("", output.text_diff), end="", flush=True)
    except KeyboardInterrupt:
        result.abort()
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    return output.message
