"""The outcome of a stress test."""

from msgspec import Struct, field

from ekiden.tools.stress.mix import KINDS

_FAILURES_SHOWN = 10


class Report(Struct, kw_only=True):
    """The fields are the keys of `--json`. Counts are of the load, without the serial checks."""

    passed: bool = False
    seed: int
    requests: int
    concurrency: int
    duration_s: float = 0.0
    kinds: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    completed: int = 0
    hung_up: int = 0
    output_tokens: int = 0
    retries: int = 0  # after a 429
    verified: int = 0
    validated: int = 0  # choices that ended by meeting their schema
    disaggregated: bool = False
    fetched_tokens: int = 0
    missed_fetches: int = 0
    preemptions: int = 0
    moved_requests: int = 0
    workers_joined: int = 0
    failures: list[str] = []

    def __str__(self) -> str:
        rows = {
            "Requests": f"{self.requests:,} in {self.duration_s:.1f} s, {self.concurrency} at a time",
            "Mix": ", ".join(f"{count:,} {kind}" for kind, count in self.kinds.items()) + f" (seed {self.seed})",
            "Replies": f"{self.completed:,} complete ({self.output_tokens:,} tokens), {self.hung_up:,} hung up on, "
            f"{self.retries:,} retries after a 429",
            "Checked": f"{self.verified} replies equal their serial rerun, {self.validated:,} choices meet a schema",
            "Transfers": f"{self.fetched_tokens:,} tokens fetched, {self.missed_fetches:,} fetches missed",
            "Upsets": f"{self.preemptions:,} preemptions, {self.moved_requests:,} requests moved, "
            f"{self.workers_joined} workers joined",
        }
        lines = [f"{name:<11}{value}" for name, value in rows.items()]
        lines += [f"FAILED: {failure}" for failure in self.failures[:_FAILURES_SHOWN]]
        if len(self.failures) > _FAILURES_SHOWN:
            lines.append(f"FAILED: and {len(self.failures) - _FAILURES_SHOWN:,} more, which --json lists")
        return "\n".join([*lines, "PASSED"] if self.passed else lines)
