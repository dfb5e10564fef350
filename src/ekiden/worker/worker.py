"""An engine joined to a runner: how they are built, and one turn of their loop."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

import torch

from ekiden.core.config import Options
from ekiden.core.engine import Engine, Limits
from ekiden.core.errors import StartupError
from ekiden.core.messages import Loading, WorkerInfo
from ekiden.core.spec import ModelSpec
from ekiden.worker import machine
from ekiden.worker.kernels import open_backend
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.memory.arena import allocate_arena
from ekiden.worker.model.checkpoint import Checkpoint, RandomWeights
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.weights import load_weights
from ekiden.worker.runner.runner import Runner

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Worker:
    def __init__(self, folder: Path, spec: ModelSpec, options: Options, report: Callable[[Loading], None]) -> None:
        setup = _choose_setup(spec, options)
        kernels = setup.device.type if options.kernels == "auto" else options.kernels
        try:
            self.runner = _load(folder, setup, kernels, options, report)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"too little memory on {setup.device}; try a lower max_num_tokens or free_gpu_memory_fraction: {error}"
            ) from None
        pages = len(self.runner.cache.arena)
        max_seq_len = min(setup.max_positions, pages * setup.tokens_per_block)
        if max_seq_len < setup.max_positions:
            logger.warning(
                "the KV cache holds %d tokens, so the context is cut from %d to that", max_seq_len, setup.max_positions
            )
        max_prompt_len = max_seq_len if options.enable_chunked_prefill else min(max_seq_len, options.max_num_tokens)
        self.engine = Engine(options, Limits(spec.vocab_size, pages, max_seq_len, max_prompt_len))
        self.overlap = not options.disable_overlap_scheduler
        self.info = WorkerInfo(
            id=uuid4().hex[:12],
            pid=os.getpid(),
            device=str(setup.device),
            device_name=machine.device_name(setup.device),
            kernels=kernels,
            dtype=str(setup.dtype).removeprefix("torch."),
            cpu_threads=setup.threads,
            tokens_per_block=setup.tokens_per_block,
            pages=pages,
            context_length=setup.max_positions,
            max_seq_len=max_seq_len,
            max_prompt_len=max_prompt_len,
            stats=self.engine.stats(),
        )

    def step(self, send_updates: Callable[[], None]) -> None:
        """Start one step. With overlap, the step before is read while this one's forward pass runs."""
        plan = self.engine.schedule(time.monotonic())
        if plan:
            self.runner.forward(plan)
        if self.overlap:
            self._commit()
            send_updates()
        if plan:
            self.runner.sample()
        if not self.overlap:
            self._commit()
            send_updates()

    def _commit(self) -> None:
        if result := self.runner.read():
            self.engine.commit(result, time.monotonic())


def _choose_setup(spec: ModelSpec, options: Options) -> Setup:
    dtype = spec.dtype if options.dtype == "auto" else options.dtype
    if dtype not in DTYPES:
        raise StartupError(
            f"the checkpoint's dtype {dtype!r} is not supported; set dtype to one of {', '.join(DTYPES)}"
        )
    if (options.max_seq_len or 0) > spec.context_length:
        raise StartupError(f"max_seq_len {options.max_seq_len} exceeds the model's context of {spec.context_length}")
    return Setup(
        spec=spec,
        dtype=DTYPES[dtype],
        device=machine.choose_device("cpu" if (options.device, options.kernels) == ("auto", "cpu") else options.device),
        threads=options.cpu_threads or machine.usable_cores(),
        tokens_per_block=options.kv_cache_config.tokens_per_block,
        max_rows=options.max_num_tokens,
        max_sequences=options.max_batch_size,
        max_positions=options.max_seq_len or spec.context_length,
    )


def _load(folder: Path, setup: Setup, kernels: str, options: Options, report: Callable[[Loading], None]) -> Runner:
    spec, device = setup.spec, setup.device
    if kernels == "cpu" and device.type != "cpu":
        raise StartupError(f"the cpu kernels cannot run on {device}")
    weight_bytes = (spec.layer_weights + spec.head_weights * (1 if spec.tied_head else 2)) * setup.dtype.itemsize
    if weight_bytes > (free := machine.free_bytes(device)):
        raise StartupError(
            f"too little memory: the weights take {weight_bytes / 2**30:.1f} GiB, and {device} has "
            f"{free / 2**30:.1f} GiB free"
        )
    dummy = options.load_format == "dummy"
    source = RandomWeights(setup.dtype, device) if dummy else Checkpoint(folder, setup.dtype, device)
    torch.set_num_threads(setup.threads)
    ops = open_backend(kernels, setup)
    decoder = Decoder(ops, load_weights(source, ops, lambda done, total: report(Loading("weights", done, total))))
    if kernels != "reference":
        # Torch's idle threads spin, and would take cores from the kernels and the front.
        torch.set_num_threads(1)
    report(Loading("kernels", 0, 1))
    runner = Runner(decoder, allocate_arena(setup, options.kv_cache_config, machine.free_bytes(device)))
    report(Loading("kernels", 1, 1))
    return runner
