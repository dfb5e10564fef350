"""An engine joined to a runner: how they are built, and one turn of their loop."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

import torch
from msgspec import structs

from ekiden.core.engine import Engine
from ekiden.core.errors import StartupError
from ekiden.core.handoff.messages import PROTOCOL, Identity, Likeness
from ekiden.core.intake import Limits
from ekiden.core.messages import Launch, Loading, WorkerInfo
from ekiden.core.speculation import draft_length
from ekiden.flight.format import Kind
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker import machine
from ekiden.worker.drafter import load_drafter
from ekiden.worker.kernels import kernels_version
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.loading import choose_setup, load_decoder
from ekiden.worker.memory.arena import SharedArena, allocate_arena, share_arena
from ekiden.worker.memory.exporter import Exporter
from ekiden.worker.runner.runner import Runner
from ekiden.worker.tiers.disk import Disk
from ekiden.worker.tiers.store import TierStore

logger = logging.getLogger(__name__)

# From this many tokens, a step is long enough to be worth a change of thread.
LONG_STEP_TOKENS = 128
DISK_GRACE_SEC = 2.0


class Worker:
    def __init__(
        self, launch: Launch, report: Callable[[Loading], None], recorder: WorkerRecorder | None = None
    ) -> None:
        self.recorder = recorder or WorkerRecorder()
        setup, options = choose_setup(launch), launch.options
        kernels = setup.device.type if options.kernels == "auto" else options.kernels
        self.shared_arena: SharedArena | None = None
        try:
            decoder, fingerprint = load_decoder(launch, setup, kernels, report)
            drafter, drafter_name = load_drafter(launch, launch.drafter, decoder) if launch.drafter else (None, "none")
            report(Loading("kernels", 0, 1))
            pool = self._allocate(launch, setup, drafter.page_bytes if drafter else 0)
            self.runner = Runner(decoder, pool, drafter, draft_length(options.speculative_config))
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"too little memory on {setup.device}; try a lower max_num_tokens or free_gpu_memory_fraction: {error}"
            ) from None
        limits, worker_id = _fit_limits(launch, setup, len(pool)), uuid4().hex[:12]
        likeness, identity = _likeness(setup, kernels, fingerprint, drafter_name), None
        if launch.peering and self.shared_arena:
            folder, (host, key) = Path(launch.socket_path).parent, structs.astuple(launch.peering)
            self.exporter = Exporter(self.shared_arena, folder, host, guarded=key is not None)
            identity = Identity(worker_id, likeness, self.exporter.source)
        self.store = _open_store(launch, pool, likeness)
        self.engine = Engine(structs.replace(options, max_num_tokens=setup.max_rows), limits, identity, self.store)
        self.overlap = not options.disable_overlap_scheduler
        # Runs a long call of the runner, which shares no state with the engine.
        self.wait_for: Callable[[Callable[[], None]], None] = lambda work: work()
        self._long_step = False
        self._scheduled = self._committed = 0  # the numbers of the latest steps to get that far
        self.info = WorkerInfo(
            id=worker_id,
            pid=os.getpid(),
            role=launch.role,
            device=str(setup.device),
            device_name=machine.device_name(setup.device),
            kernels=kernels,
            dtype=setup.spec.dtype,
            cpu_threads=setup.threads,
            tokens_per_block=setup.tokens_per_block,
            pages=limits.pages,
            context_length=setup.max_positions,
            max_seq_len=limits.max_seq_len,
            max_prompt_len=limits.max_prompt_len,
            stats=self.engine.stats(),
        )

    def step(self, flush: Callable[[], None]) -> bool:
        """Start one step, and say whether there was work. With overlap, the one before is read meanwhile."""
        recorder, asynchronous = self.recorder, self.runner.ops.asynchronous
        recorder.enter(Kind.SCHEDULE, self._scheduled + 1)
        plan, committed = self.engine.schedule(time.monotonic()), False
        if plan:
            self._scheduled += 1
            recorder.batch(self._scheduled, plan, self.engine.stats())
            recorder.enter(Kind.FORWARD if asynchronous else Kind.PREPARE, self._scheduled)
            self.runner.forward(plan)
        if self.overlap:
            committed = self._commit()
            flush()
        if plan:
            recorder.enter(Kind.SAMPLE if asynchronous else Kind.COMPUTE, self._scheduled)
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

    def _allocate(self, launch: Launch, setup: Setup, extra_bytes: int) -> torch.Tensor:
        config, free_bytes = launch.options.kv_cache_config, machine.share_of_memory(setup.device, launch)
        if launch.peering is None:
            return allocate_arena(setup, config, free_bytes, extra_bytes)
        self.shared_arena = share_arena(setup, config, free_bytes, extra_bytes)
        return self.shared_arena.tensor


def _likeness(setup: Setup, kernels: str, weights: str, drafter: str) -> Likeness:
    spec = structs.asdict(setup.spec) | {"KV dtype": setup.cache_dtype, "tokens_per_block": setup.tokens_per_block}
    # These change no page, or are part of the weights' fingerprint or of the KV dtype.
    for name in ("context_length", "tied_head", "quantization", "fp8_cache"):
        del spec[name]
    likeness = {"protocol": PROTOCOL, "kernels": kernels, "weights": weights, "drafter": drafter}
    return likeness | {name: str(value) for name, value in spec.items()}


def _open_store(launch: Launch, pool: torch.Tensor, likeness: Likeness) -> TierStore | None:
    config, workers = launch.options.kv_cache_config, launch.share.count
    if not (config.enable_block_reuse and (config.host_cache_size or config.disk_cache_size)):
        return None
    disk = None
    if config.disk_cache_size and config.disk_cache_path:
        # Files outlast the kernels that made them, and the machine.
        meaning = repr((sorted(likeness.items()), kernels_version(), machine.device_name(pool.device)))
        disk = Disk(config.disk_cache_path, config.disk_cache_size // workers, pool.shape[1], meaning.encode())
    return TierStore(pool, config.host_cache_size // workers, disk)


def _fit_limits(launch: Launch, setup: Setup, pages: int) -> Limits:
    longest = setup.layout.longest_sequence(pages, setup.tokens_per_block, setup.max_positions)
    if not longest:
        raise StartupError(f"too little memory for the KV cache: {pages} pages do not hold a block of every layer")
    if longest < setup.max_positions:
        logger.warning(
            "the KV cache holds %d tokens, so the context is cut from %d to that", longest, setup.max_positions
        )
    longest_prompt = longest if launch.options.enable_chunked_prefill else min(longest, setup.max_rows)
    return Limits(setup.spec.vocab_size, pages, longest, longest_prompt, setup.layout)
