"""Checking a reply that was made under load against the same work done alone."""

import secrets
from collections.abc import Sequence
from dataclasses import fields
from itertools import zip_longest

from ekiden.core.errors import EkidenError
from ekiden.tools.stress.mix import Request
from ekiden.tools.stress.replies import Output, Sender


def fresh_salt() -> str:
    """No cached page, sound or corrupt, can serve a request with this `cache_salt`."""
    return secrets.token_hex(16)


async def verify(sender: Sender, request: Request, outputs: list[Output], tokens_per_block: int) -> None:
    """Raises at the first difference."""
    alone = request._replace(body=request.body | {"stream": False, "cache_salt": fresh_salt()})
    for index, (output, rerun) in enumerate(zip(outputs, await sender.complete(alone), strict=True)):
        for field in fields(Output):
            what = f"choice {index} differs from a serial rerun in its {field.name}"
            _compare(what, getattr(output, field.name) or (), getattr(rerun, field.name) or ())
    scored = await _score_without_transfer(sender, outputs[0], tokens_per_block)
    _compare("its logprobs differ from those computed without a transfer", outputs[0].logprobs, scored)


async def _score_without_transfer(sender: Sender, output: Output, tokens_per_block: int) -> list[float | None]:
    """A transfer that always does the same damage would spoil a rerun alike.

    But a prompt's whole blocks are scored by the worker that computes them, from its own pages. So the output is sent
    as part of a prompt, with padding that puts all of it in whole blocks.
    """
    tokens = output.prompt + output.tokens
    padding = [0] * (-len(tokens) % tokens_per_block + 1)
    return (await sender.score(tokens + padding, fresh_salt()))[len(output.prompt) : len(tokens)]


def _compare(what: str, got: Sequence[object], wanted: Sequence[object]) -> None:
    for position, (ours, theirs) in enumerate(zip_longest(got, wanted)):
        if ours != theirs:
            raise EkidenError(f"{what}, first at position {position}: {ours!r:.200} against {theirs!r:.200}")
