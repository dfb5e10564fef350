"""One stress test from start to report: the load, a clean cluster, the serial checks, a clean cluster again."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

from ekiden.core.errors import EkidenError
from ekiden.tools.client import Client
from ekiden.tools.stress.cluster import POLL_SEC, Watch
from ekiden.tools.stress.mix import MAX_OUTPUT_TOKENS, Limits, Mix, Request, ask_for_logprobs
from ekiden.tools.stress.replies import Output, Sender
from ekiden.tools.stress.report import Report
from ekiden.tools.stress.verify import fresh_salt, verify

SAMPLE_SIZE = 64
STALL_SEC = 120.0
SENDING, CHECKING = "Sending requests", "Checking replies"

# Takes the stage, and how many of how many requests it has done.
OnProgress = Callable[[str, int, int], None]


async def stress(
    client: Client,
    requests: int,
    concurrency: int,
    seed: int,
    on_progress: OnProgress = lambda stage, done, total: None,
    max_output_tokens: int = MAX_OUTPUT_TOKENS,
) -> Report:
    """Raises only if the test cannot begin."""
    report = Report(seed=seed, requests=requests, concurrency=concurrency)
    async with client:
        try:
            async with asyncio.timeout(STALL_SEC):
                watch = await Watch.start(client)
                limits = await watch.limits()
        except TimeoutError:
            raise EkidenError(f"{client.url} did not answer within {STALL_SEC:g} s") from None
        await _Run(Sender(client), watch, limits, Mix(seed, limits, max_output_tokens), report, on_progress).run()
    report.passed = not report.failures
    return report


class _Run:
    def __init__(
        self, sender: Sender, watch: Watch, limits: Limits, mix: Mix, report: Report, on_progress: OnProgress
    ) -> None:
        self._sender, self._watch, self._limits, self._mix = sender, watch, limits, mix
        self._report, self._on_progress = report, on_progress
        kept = [number for number in range(report.requests) if mix.kind(number) != "cancelled"]
        self._sample = set(Random(report.seed).sample(kept, min(len(kept), SAMPLE_SIZE)))
        self._to_verify: list[tuple[Request, list[Output]]] = []
        self._in_flight: dict[int, Request] = {}
        self._ended = 0
        self._reply_sec = 0.1  # how long the latest reply took
        self._salt = fresh_salt()  # or a second run with this seed would find its prompts cached, and transfer none

    async def run(self) -> None:
        try:
            async with asyncio.timeout(STALL_SEC) as deadline, asyncio.TaskGroup() as group:
                polling = group.create_task(self._follow(deadline))
                try:
                    await self._stages()
                except EkidenError as error:
                    self._fail(f"the cluster cannot be inspected: {error}")
                polling.cancel()
        except TimeoutError:
            waiting = "; ".join(map(str, list(self._in_flight.values())[:5])) or "its status"
            self._fail(f"the cluster made no progress for {STALL_SEC:g} s, while we waited for {waiting}")

    async def _stages(self) -> None:
        started, unsent = time.monotonic(), iter(range(self._report.requests))
        await asyncio.gather(*(self._send_each(unsent) for _ in range(self._report.concurrency)))
        self._report.duration_s = time.monotonic() - started
        clean = await self._expect_clean()
        self._count()
        if self._report.disaggregated and not self._report.fetched_tokens:
            self._fail("the cluster is disaggregated, but no worker fetched a page")
        for request, outputs in self._to_verify:
            with self._blaming(request):
                await verify(self._sender, request, outputs, self._limits.tokens_per_block)
                self._report.verified += 1
        if not self._report.verified and not self._report.failures:
            self._fail("no reply was checked; send more requests")
        if clean:
            await self._expect_clean()

    async def _follow(self, deadline: asyncio.Timeout) -> None:
        """Show the progress, and put off the deadline whenever a request ends or a worker steps."""
        progress = None
        while True:
            await asyncio.sleep(POLL_SEC)
            with suppress(EkidenError):  # the requests will say what is wrong
                await self._watch.look()
            if (checked := self._ended - self._report.requests) < 0:
                self._on_progress(SENDING, self._ended, self._report.requests)
            else:
                self._on_progress(CHECKING, checked, len(self._to_verify))
            before, progress = progress, (self._ended, self._watch.gained("steps"))
            if progress != before:
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SEC)

    async def _send_each(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            request = self._mix.request(number)
            request.body["cache_salt"] = self._salt
            # Damage that changes no token still changes a logprob.
            if number in self._sample and "logprobs" not in request.body:
                ask_for_logprobs(request.body, top=0)
            self._report.kinds[request.kind] += 1
            with self._blaming(request):
                await (self._abandon(request) if request.kind == "cancelled" else self._complete(request))

    async def _complete(self, request: Request) -> None:
        sent = time.monotonic()
        outputs = await self._sender.complete(request)
        self._reply_sec = time.monotonic() - sent
        self._report.completed += 1
        self._report.output_tokens += sum(len(output.tokens) for output in outputs)
        self._report.validated += sum(output.finish_reason == "stop" for output in outputs)
        if request.number in self._sample:
            self._to_verify.append((request, outputs))

    async def _abandon(self, request: Request) -> None:
        if request.patience is None:
            await self._sender.start_and_hang_up(request)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._complete(request), request.patience * self._reply_sec)
                return
        self._report.hung_up += 1

    async def _expect_clean(self) -> bool:
        if faults := await self._watch.wait_clean():
            self._fail(f"the cluster did not end clean: {'; '.join(faults)}")
        return not faults

    def _count(self) -> None:
        report, watch = self._report, self._watch
        report.retries, report.disaggregated = self._sender.retries, watch.disaggregated
        report.moved_requests, report.workers_joined = watch.moved_requests, watch.workers_joined
        for counter in ("fetched_tokens", "missed_fetches", "preemptions"):
            setattr(report, counter, watch.gained(counter))

    @contextmanager
    def _blaming(self, request: Request) -> Iterator[None]:
        """A request that is interrupted stays in flight, so that a stall can name it."""
        self._in_flight[request.number] = request
        try:
            yield
        except EkidenError as error:
            self._fail(f"{request}: {error}")
        del self._in_flight[request.number]
        self._ended += 1

    def _fail(self, reason: str) -> None:
        self._report.failures.append(f"seed {self._report.seed}, {reason}")
