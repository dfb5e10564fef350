"""Carries out plans on the device. The order of calls is forward(N + 1), read(N), sample(N + 1)."""

from typing import Any

import numpy as np
import torch

from ekiden.core.plan import Plan, StepResult
from ekiden.worker.kernels.ops import Cache, Ints
from ekiden.worker.kernels.transfer import upload
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.runner.batch import make_batch, wanted_rows
from ekiden.worker.runner.drafter import Drafter
from ekiden.worker.runner.sampler import Drafts, Sampled, Sampler


class Runner:
    def __init__(self, decoder: Decoder[Any], pool: torch.Tensor, drafter: Drafter | None, most_drafts: int) -> None:
        """`pool` is bytes, a row for each page: the decoder's part, then the drafter's."""
        self.decoder, self.ops, self.pool, self.drafter = decoder, decoder.ops, pool, drafter
        setup = self.ops.setup
        # Each row starts at a multiple of 16 bytes, or Triton would compile a variant for it.
        blocks = 4 * -(-setup.max_positions // (4 * setup.tokens_per_block))
        table_shape = len(setup.layout.windows), setup.max_sequences, blocks
        self.cache = Cache(
            setup.view_pages(pool),
            page_table=torch.zeros(table_shape, dtype=torch.int32, device=setup.device),
            last_tokens=torch.zeros((1 + most_drafts) * setup.max_sequences, dtype=torch.int32, device=setup.device),
        )
        decoder.record(self.cache)
        if drafter:
            drafter.attach(pool[:, setup.page_bytes :], self.cache)
        self._sampler = Sampler(self.ops, self.logits)
        self._unread: tuple[Plan, Sampled] | None = None
        self._sampled_event = torch.cuda.Event() if setup.device.type == "cuda" else None

    def announce(self, plan: Plan) -> None:
        """For the earlier stages of a pipeline, which start on a plan before `forward` is called for it."""

    def logits(self, rows: Ints) -> torch.Tensor:
        return self.ops.logits(self.decoder.hidden, rows)

    def forward(self, plan: Plan) -> None:
        self._plan, self._batch = plan, make_batch(plan.slots, plan.ends, plan.counts, plan.tokens)
        for admission in plan.admissions:
            self._sampler.admit(admission)
            if self.drafter:
                self.drafter.admit(admission.slot)
        if plan.table_writes:
            writes = np.array(plan.table_writes, np.int32).T.copy()
            self.ops.note_pages(*writes)
            if self.drafter:
                self.drafter.note_pages(*writes[1:, writes[0] == 0])
            groups, slots, blocks, pages = upload(writes, self.ops.setup.device)
            self.cache.page_table[groups, slots, blocks] = pages
        for _, source, target in plan.page_copies:
            self.pool[target] = self.pool[source]
        if self.ops.asynchronous:
            self._compute()

    def sample(self) -> None:
        # A back end that blocks runs the pass only now, or it would hold up the tokens of the step before.
        if not self.ops.asynchronous:
            self._compute()
        self._unread = self._plan, self._sampler.launch(self._plan, self._batch, self._drafts())
        if self._sampled_event:
            self._sampled_event.record()

    @property
    def has_unread_step(self) -> bool:
        return self._unread is not None

    def wait(self) -> None:
        """Block until the step that was sampled last is done."""
        if self._sampled_event:
            self._sampled_event.synchronize()

    def read(self) -> StepResult:
        """Call it after `wait`."""
        assert self._unread is not None
        (plan, sampled), self._unread = self._unread, None
        result = self._sampler.read(sampled)
        if self.drafter:
            self.drafter.observe(plan, result)
        return result

    def _compute(self) -> None:
        if self.drafter:
            self.drafter.draft(self._plan, self._batch, self._sampler.draws)
        self.ops.replay(self._batch._replace(wanted=wanted_rows(self._plan, self._batch.starts)))
        if self.drafter:
            self.drafter.follow(self._plan, self._batch)

    def _drafts(self) -> Drafts:
        if self.drafter:
            return self.drafter.read_drafts(self._plan)
        ends = self._batch.starts[1:]
        return {
            entry: self._plan.tokens[ends[entry] - count : ends[entry]] for entry, count in self._plan.drafts.items()
        }
