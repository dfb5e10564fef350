"""The ops as Triton launches, captured in a CUDA graph for each part of a step and each bucket of step sizes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.cuda import wanted
from ekiden.worker.kernels.cuda.head import Head
from ekiden.worker.kernels.cuda.launch import capture, load_together, run_all
from ekiden.worker.kernels.cuda.matmul import Linear
from ekiden.worker.kernels.cuda.mixture import Mixture
from ekiden.worker.kernels.cuda.paged import PagedOps
from ekiden.worker.kernels.cuda.step import Needs, Part, bucket_sizes
from ekiden.worker.kernels.ops import Batch, Cache, Ints, Scales, Scores, Setup

# A kernel with no work costs a microsecond or two. Small steps are captured without those as well.
MOST_ROWS_WITH_VARIANTS = 512


class CudaBackend(PagedOps):
    max_logit_rows = 512

    def __init__(self, setup: Setup) -> None:
        self.asynchronous = setup.device.type == "cuda"
        if not (self.asynchronous or triton.knobs.runtime.interpret):
            raise StartupError("the cuda kernels need a GPU, or TRITON_INTERPRET=1")
        if self.asynchronous and torch.cuda.get_device_capability(setup.device) < (8, 0):
            raise StartupError("the cuda kernels need compute capability 8.0 or later; try kernels: reference")
        super().__init__(setup)
        self._sizes = bucket_sizes(setup.max_rows)
        self._inputs = [self._step_inputs(size) for size in self._sizes]
        self._wanted: wanted.Wanted | None = None  # of the latest step, if it dropped the other rows
        self._drops_rows = False  # whether the recorded step ends with the wanted rows alone
        self._mixture = setup.spec.experts and Mixture(setup, setup.spec.experts, self._gpu)
        # Only a row of the step can have logits.
        self._head = Head(setup, self._gpu, min(self.max_logit_rows, setup.max_rows))

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Linear:
        matrix = super().pack(weight, bias, gated, scales)
        if self._mixture and weight.ndim == 3 and matrix.scales:
            # Now, before the cache takes what memory is left.
            (self._room if gated else self._mixture.room)(matrix.weight, matrix.scales)
        return matrix

    def record(self, forward: Callable[[], None], cache: Cache, head: Linear) -> None:
        self._cache, self._head_matrix = cache, head
        steps = []
        for inputs in self._inputs:
            self._step, self._step_parts = inputs, list[Part]()
            self.cut()
            forward()
            steps.append(self._step_parts)
        if self.asynchronous:
            launches = [launch for step in steps for part in step for _, launch in part]
            load_together(launches + self._head.every_launch(head, cache.last_tokens), self.setup.threads)
        self._replays = [
            [self._variants(size, part) for part in step] for size, step in zip(self._sizes, steps, strict=True)
        ]

    def cut(self) -> None:
        self._launches = []
        self._step_parts.append(self._launches)

    def replay_parts(self, batch: Batch) -> Iterator[None]:
        bucket = bisect_left(self._sizes, len(batch.tokens))
        dropping = self._drops_rows and self._sizes[bucket] >= wanted.LEAST_ROWS
        self._wanted = wanted.Wanted(batch.wanted) if dropping and batch.wanted is not None else None
        needs = self._inputs[bucket].fill(batch, self._wanted)
        for variants in self._replays[bucket]:
            variants[needs]()
            yield

    def keep_wanted(self, attended: Tensor, residual: Tensor) -> None:
        step = self._step
        if step.size < wanted.LEAST_ROWS:
            return
        for level, launch in reversed(self._launches):
            if level is Needs.WIDE:
                spans = next(spans for spans in step.spans.values() if spans.wide is launch.args[0])
                launch.args = spans.wanted, *launch.args[1:]
                break
        for x in (attended, residual):
            sizes = {"WIDTH": x.shape[1], "PADDED": triton.next_power_of_2(x.shape[1])}
            self._add(wanted.move_rows, (self._gpu.processors,), step.moves, step.work, x, **sizes)
        self._step, self._drops_rows = copy(step), True
        self._step.counts = step.wanted_counts

    def experts(self, x: Tensor, router: Linear, gate_up: Linear, down: Linear, out: Tensor) -> None:
        assert self._mixture
        inputs = self._rounded(x, gate_up.weight, gate_up.scales, keep=True) if gate_up.scales else x
        launches = self._mixture.launches(self._step, x, inputs, router, gate_up, down, out)
        self._launches += [(Needs.NARROW, launch) for launch in launches]

    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        return self._head.logits(hidden, self._wanted.places_of(rows) if self._wanted else rows, self._head_matrix)

    def mask(self, logits: Tensor, rows: Ints, allowed: Ints) -> None:
        self._head.mask(logits, rows, allowed)

    def sample(self, logits: Tensor, draws: NDArray[np.void], cells: Ints) -> Tensor:
        return self._head.sample(logits, draws, cells, self._cache.last_tokens)

    def tokens_on_host(self, tokens: Tensor) -> Tensor:
        return self._head.keep_on_host(len(tokens))

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        return self._head.score(logits, tokens, rows, top)

    def _variants(self, size: int, part: Part) -> list[Callable[[], None]]:
        """A replay of the part for each level of `Needs`. Levels with the same launches share one."""
        replays, variants = dict[int, Callable[[], None]](), []
        for needs in Needs:
            launches = [launch for level, launch in part if level <= needs or size > MOST_ROWS_WITH_VARIANTS]
            if len(launches) not in replays:
                captured = self.asynchronous and launches
                replays[len(launches)] = capture(launches) if captured else partial(run_all, launches)
            variants.append(replays[len(launches)])
        return variants
