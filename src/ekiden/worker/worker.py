"""An engine joined to a runner: how they are built, and one turn of their loop."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

import msgspec
import torch
from msgspec import structs

from ekiden.core.engine import Engine
from ekiden.core.errors import StartupError
from ekiden.core.handoff.messages import PROTOCOL, Identity, Likeness
from ekiden.core.intake import Limits
from ekiden.core.messages import Launch, Loading, WorkerInfo
from ekiden.core.plan import Plan
from ekiden.core.ranks.pools import Pools
from ekiden.core.ranks.split import Split
from ekiden.flight.format import Kind
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker import machine
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.model.fingerprint import fingerprint
from ekiden.worker.model.weights import refuse_unused
from ekiden.worker.ranks.orders import Line
from ekiden.worker.ranks.rank import Rank
from ekiden.worker.ranks.reading import PoolSource, Readers
from ekiden.worker.tiers.disk import Disk
from ekiden.worker.tiers.store import TierStore

logger = logging.getLogger(__name__)

# From this many tokens, a step is long enough to be worth a change of thread.
LONG_STEP_TOKENS = 128
DISK_GRACE_SEC = 2.0


class Worker:
    def __init__(
        self,
        launch: Launch,
        report: Callable[[Loading], None],
        recorder: WorkerRecorder | None = None,
        lines: Sequence[Line] = (),
    ) -> None:
        """`lines` lead to the other ranks."""
        self.recorder = recorder or WorkerRecorder()
        rank, options = Rank(launch, report, list(lines)), launch.options
        setup, split, self.runner = rank.setup, rank.split, rank.runner
        refuse_unused(rank.spec, set.intersection(*(facts.unused for facts in rank.facts)))
        limits, worker_id = _fit_limits(launch, setup, min(facts.pages for facts in rank.facts)), uuid4().hex[:12]
        likeness = _likeness(rank)
        identities = [
            _identity(worker_id, likeness, rank, pool) if launch.peering else None for pool in range(split.pools)
        ]
        self.readers = Readers(rank.reader, list(lines), split) if rank.reader else None
        self.store = _open_store(launch, self.runner.pool, likeness)
        options = structs.replace(options, max_num_tokens=setup.max_rows)
        self.engine = (
            Pools(options, limits, identities)
            if split.pools > 1
            else Engine(options, limits, identities[0], self.store)
        )
        self._stages, self._announced = split.stages, deque[Plan]()
        self.overlap = not options.disable_overlap_scheduler and split.stages == 1
        # Runs a long call of the runner, which shares no state with the engine.
        self.wait_for: Callable[[Callable[[], None]], None] = lambda work: work()
        self._long_step = False
        self._scheduled = self._started = self._committed = 0  # the numbers of the latest steps to get that far
        self.info = WorkerInfo(
            id=worker_id,
            pid=os.getpid(),
            role=launch.role,
            device=str(setup.device),
            device_name=machine.device_name(setup.device),
            kernels=rank.kernels,
            dtype=setup.spec.dtype,
            cpu_threads=setup.threads,
            tokens_per_block=setup.tokens_per_block,
            pages=limits.pages * split.pools,
            context_length=setup.max_positions,
            max_seq_len=limits.max_seq_len,
            max_prompt_len=limits.max_prompt_len,
            stats=self.engine.stats(),
        )

    def step(self, flush: Callable[[], None]) -> bool:
        """Start one step, and say whether there was work. With overlap, the one before is read meanwhile."""
        recorder, asynchronous = self.recorder, self.runner.ops.asynchronous
        committed = self.engine.awaits_drafts and self._commit()
        recorder.enter(Kind.SCHEDULE, self._scheduled + 1)
        plan = self._next_plan()
        if plan:
            self._started += 1
            recorder.enter(Kind.FORWARD if asynchronous else Kind.PREPARE, self._started)
            self.runner.forward(plan)
        if self.overlap:
            committed |= self._commit()
            flush()
        if plan:
            recorder.enter(Kind.SAMPLE if asynchronous else Kind.COMPUTE, self._started)
            self._long_step = len(plan.tokens) >= LONG_STEP_TOKENS
            self._run(self.runner.sample, blocks=not asynchronous)
        if not self.overlap:
            self._commit()
            flush()
        return committed or plan is not None

    def wait_for_disk(self) -> None:
        """Give the last requests' pages a moment to reach the disk. It is for another thread, just before the exit."""
        deadline_sec, quiet_looks = time.monotonic() + DISK_GRACE_SEC, 0
        while self.store and self.store.has_disk and quiet_looks < 2 and time.monotonic() < deadline_sec:
            quiet_looks = quiet_looks + 1 if self.engine.idle and not self.store.writing else 0
            time.sleep(0.01)

    def _next_plan(self) -> Plan | None:
        """The oldest, once every stage of the pipeline has been given one."""
        while len(self._announced) < self._stages and (plan := self.engine.schedule(time.monotonic())):
            self._scheduled += 1
            self.recorder.batch(self._scheduled, plan, self.engine.stats())
            self.runner.announce(plan)
            self._announced.append(plan)
        return self._announced.popleft() if self._announced else None

    def _commit(self) -> bool:
        if not self.runner.has_unread_step:
            self.recorder.enter(Kind.SEND)
            return False
        self._committed += 1
        self.recorder.enter(Kind.WAIT, self._committed)
        self._run(self.runner.wait, blocks=self.runner.ops.asynchronous)
        self.recorder.enter(Kind.COMMIT, self._committed)
        self.engine.commit(self.runner.read(), time.monotonic())
        self.recorder.enter(Kind.SEND, self._committed)
        return True

    def _run(self, work: Callable[[], None], blocks: bool) -> None:
        if blocks and self._long_step:
            self.wait_for(work)
        else:
            work()


def _likeness(rank: Rank) -> Likeness:
    """It leaves out how the model is split."""
    scheme = rank.spec.quantization
    fields = structs.asdict(rank.spec) | {
        "quantization": scheme and (scheme.dtype, scheme.granularity, scheme.static_inputs),
        "KV dtype": rank.setup.cache_dtype,
        "tokens_per_block": rank.setup.tokens_per_block,
        "protocol": PROTOCOL,
        "kernels": rank.kernels,
        "weights": fingerprint(facts.sums for facts in rank.facts),
        "drafter": rank.drafter_name or "none",
    }
    return {
        name: str(value) for name, value in fields.items() if name not in ("context_length", "tied_head", "fp8_cache")
    }


def _identity(worker_id: str, likeness: Likeness, rank: Rank, pool: int) -> Identity:
    sources = [rank.facts[each].source for each in rank.split.ranks_of(pool)]
    source = msgspec.msgpack.encode(PoolSource(rank.split, pool, sources))
    return Identity(worker_id, likeness, source, len(sources), pool, rank.split.pools)


def _open_store(launch: Launch, pool: torch.Tensor, likeness: Likeness) -> TierStore | None:
    config, workers = launch.options.kv_cache_config, launch.share.count
    if not (config.enable_block_reuse and (config.host_cache_size or config.disk_cache_size)):
        return None
    disk = None
    if config.disk_cache_size and config.disk_cache_path:
        # Files outlast the code that made them, and the machine.
        meaning = repr((sorted(likeness.items()), _code_version(), machine.device_name(pool.device)))
        disk = Disk(config.disk_cache_path, config.disk_cache_size // workers, pool.shape[1], meaning.encode())
    return TierStore(pool, config.host_cache_size // workers, disk)


def _code_version() -> str:
    """Changes with any line that could change the bits or the order of a page."""
    files = sorted(path for name in ("kernels", "model") for path in (Path(__file__).parent / name).rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest() + torch.__version__


def _fit_limits(launch: Launch, setup: Setup, pages: int) -> Limits:
    longest = setup.layout.longest_sequence(pages, setup.tokens_per_block, setup.max_positions)
    if not longest:
        raise StartupError(f"too little memory for the KV cache: {pages} pages do not hold a block of every layer")
    if longest < setup.max_positions:
        logger.warning(
            "the KV cache holds %d tokens, so the context is cut from %d to that", longest, setup.max_positions
        )
    longest_prompt = (
        longest
        if launch.options.enable_chunked_prefill
        else min(longest, setup.max_rows // Split.of(launch.options).pools)
    )
    return Limits(setup.spec.vocab_size, pages, longest, longest_prompt, setup.layout)
