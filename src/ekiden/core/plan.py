"""What the scheduler asks of the runner for one step, and what comes back."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from msgspec import Struct, structs

from ekiden.core.messages import Sampling, Scored


class Admission(Struct):
    """A slot's new owner, with all that its sampling depends on."""

    slot: int
    tokens: bytes  # int32
    prompt_len: int
    sampling: Sampling


class PromptScoring(Struct):
    """An entry's rows after the first `skip` are to be scored against the tokens that follow them in the prompt."""

    entry: int
    skip: int
    targets: list[int]
    top: int


class Plan(Struct):
    """Entry i computes the `counts[i]` positions before `ends[i]` in `slots[i]`, and samples from the last of them.

    An unfinished prompt samples too: the token is dropped, but shows whether the chunk is finite.
    """

    admissions: list[Admission] = []
    table_writes: list[tuple[int, int, int, int]] = []  # (group, slot, block, page)
    page_copies: list[tuple[int, int, int]] = []  # (slot, source, target), in order and before the forward pass
    slots: list[int] = []
    ends: list[int] = []
    counts: list[int] = []
    tokens: list[int] = []  # ~slot stands for the token that the step before is still sampling there
    prompt_scoring: list[PromptScoring] = []
    drafts: dict[int, int] = {}  # by entry: how many of its last rows are guesses; it samples from the row before, too


class StepResult(Struct):
    """All by entry of the plan. A negative token means that the entry's logits were not finite."""

    tokens: list[int]
    scores: dict[int, Scored] = {}
    prompt_scores: dict[int, list[Scored]] = {}
    # For an entry with drafts: the token drawn after each draft that was right, with its score if one is wanted.
    following: dict[int, list[tuple[int, Scored | None]]] = {}
    errors: dict[int, str] = {}  # why a request cannot go on, though its pages are sound


def join_plans(plans: list[Plan]) -> Plan:
    """The plans of engines that share no slot, as one step."""
    joined = Plan()
    for plan in plans:
        first = len(joined.slots)
        joined.drafts |= {first + entry: count for entry, count in plan.drafts.items()}
        joined.prompt_scoring += [structs.replace(each, entry=first + each.entry) for each in plan.prompt_scoring]
        for name in ("admissions", "table_writes", "page_copies", "slots", "ends", "counts", "tokens"):
            getattr(joined, name).extend(getattr(plan, name))
    return joined


def split_result(result: StepResult, plans: list[Plan]) -> Iterator[StepResult]:
    """Undoes `join_plans`."""
    for first, end in pairwise(accumulate((len(plan.slots) for plan in plans), initial=0)):
        by_entry = (
            {entry - first: value for entry, value in field.items() if first <= entry < end}
            for field in structs.astuple(result)[1:]
        )
        yield StepResult(result.tokens[first:end], *by_entry)
