"""Sending a trace to a live engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ekiden.tools.bench.outcomes import Goals, Outcome, Summary, fitting, summarize_trace
from ekiden.tools.bench.trace import Arrival
from ekiden.tools.bench.workload import WARM_UP_OUTPUT_LEN, Send, send_checked, task_group

WARM_UP_INPUT_LEN = 16
GAP_DIGITS = 5  # of a second, so that counting the gaps takes little memory


class Replay(NamedTuple):
    """With a `concurrency` the trace's times are ignored, and each request that ends is followed by the next."""

    trace: list[Arrival]
    goals: Goals
    seed: int
    concurrency: int | None = None

    async def run(self, send: Send, vocab_size: int, max_seq_len: int, max_prompt_len: int) -> Summary:
        kept = fitting(self.trace, max_seq_len, max_prompt_len)
        outcomes: list[Outcome] = []
        gaps_sec: Counter[float] = Counter()

        async def stream(arrivals: Iterable[Arrival], due_sec: float | None = None) -> None:
            for arrival in arrivals:
                timing = await send_checked(send, self._prompt(arrival.parts, vocab_size), arrival.output_len)
                # From when it was due: a client that falls behind must not make the server look quick.
                times = due_sec or timing.sent, timing.arrivals[0], timing.arrivals[-1]
                outcomes.append(Outcome(*times, arrival.input_len, arrival.output_len, timing.cached_tokens))
                gaps_sec.update(np.diff(timing.arrivals).round(GAP_DIGITS).tolist())

        warm_up = self._prompt([(0, min(kept[0].input_len, WARM_UP_INPUT_LEN))], vocab_size)
        await send_checked(send, warm_up, min(kept[0].output_len, WARM_UP_OUTPUT_LEN))
        async with task_group() as group:
            if self.concurrency:
                unsent = iter(kept)
                for _ in kept[: self.concurrency]:
                    group.create_task(stream(unsent))
            else:
                start_sec = time.perf_counter() - kept[0].at_sec
                for arrival in kept:
                    due_sec = start_sec + arrival.at_sec
                    await asyncio.sleep(due_sec - time.perf_counter())
                    group.create_task(stream([arrival], min(due_sec, time.perf_counter())))
        return summarize_trace(outcomes, gaps_sec, len(self.trace) - len(kept), self.goals)

    def _prompt(self, parts: Iterable[tuple[int, int]], vocab_size: int) -> list[int]:
        drawn = [np.random.default_rng([self.seed, id]).integers(vocab_size, size=length) for id, length in parts]
        tokens: list[int] = np.concatenate(drawn).tolist()
        return tokens
