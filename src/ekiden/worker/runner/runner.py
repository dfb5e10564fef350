"""Carries out plans on the device. The order of calls is forward(N + 1), read(N), sample(N + 1)."""

from typing import Any

import numpy as np
import torch

from ekiden.core.plan import Plan, StepResult
from ekiden.worker.kernels.ops import Batch, Cache
from ekiden.worker.kernels.transfer import upload
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.runner.sampler import Sampled, Sampler


class Runner:
    def __init__(self, decoder: Decoder[Any], arena: torch.Tensor) -> None:
        self.ops = decoder.ops
        setup = self.ops.setup
        # Each row starts at a multiple of 16 bytes, or Triton would compile a variant for it.
        blocks = 4 * -(-setup.max_positions // (4 * setup.tokens_per_block))
        table_shape = len(setup.layout.windows), setup.max_sequences, blocks
        self.cache = Cache(
            arena,
            page_table=torch.zeros(table_shape, dtype=torch.int32, device=setup.device),
            last_tokens=torch.zeros(setup.max_sequences, dtype=torch.int32, device=setup.device),
        )
        self.ops.record(decoder.forward, self.cache, decoder.weights.head)
        self._sampler = Sampler(decoder)
        self._sampled: Sampled | None = None
        self._sampled_event = torch.cuda.Event() if setup.device.type == "cuda" else None

    def forward(self, plan: Plan) -> None:
        self._plan, self._batch = plan, _batch(plan)
        if plan.table_writes:
            writes = np.array(plan.table_writes, np.int32).T.copy()
            self.ops.note_pages(*writes)
            groups, slots, blocks, pages = upload(writes, self.ops.setup.device)
            self.cache.page_table[groups, slots, blocks] = pages
        for source, target in plan.page_copies:
            self.cache.arena[target] = self.cache.arena[source]
        if self.ops.asynchronous:
            self.ops.replay(self._batch)

    def sample(self) -> None:
        # A back end that blocks runs the pass only now, or it would hold up the tokens of the step before.
        if not self.ops.asynchronous:
            self.ops.replay(self._batch)
        for admission in self._plan.admissions:
            self._sampler.admit(admission)
        self._sampled = self._sampler.launch(self._plan, self._batch)
        if self._sampled_event:
            self._sampled_event.record()

    @property
    def has_unread_step(self) -> bool:
        return self._sampled is not None

    def wait(self) -> None:
        """Block until the step that was sampled last is done."""
        if self._sampled_event:
            self._sampled_event.synchronize()

    def read(self) -> StepResult:
        """Call it after `wait`."""
        sampled, self._sampled = self._sampled, None
        assert sampled is not None
        return self._sampler.read(sampled)


def _batch(plan: Plan) -> Batch:
    slots, ends, counts = np.array([plan.slots, plan.ends, plan.counts], np.int32)
    starts = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=starts[1:])
    positions = np.arange(len(plan.tokens), dtype=np.int32) + (ends - starts[1:]).repeat(counts)
    return Batch(np.array(plan.tokens, np.int32), positions, slots.repeat(counts), starts)
