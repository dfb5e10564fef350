"""A layer of experts as launches, and the memory that they work in."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.core.spec import Experts
from ekiden.worker.kernels.cuda import experts, rowwise
from ekiden.worker.kernels.cuda.fp8 import Rounded, WeightScales
from ekiden.worker.kernels.cuda.launch import Gpu, Launch
from ekiden.worker.kernels.cuda.matmul import Linear, multiply
from ekiden.worker.kernels.cuda.step import StepInputs
from ekiden.worker.kernels.ops import Setup

COMBINED_LANES = 1024


class ExpertTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4


def choose_tile(gpu: Gpu, queue: float, matrix: Linear) -> ExpertTile:
    """For queues of this mean length. The choice changes the speed, never the bits. Fitted on an H100."""
    element_bytes = matrix.weight.element_size()
    depth = 128 // element_bytes  # in FP8, a block
    if element_bytes == 4:
        tile = ExpertTile(16, 64, depth, 3)
    elif queue <= 8:
        tile = ExpertTile(16, 64, 128, 5)
    elif queue <= 16:
        tile = ExpertTile(32, 128, depth, 4)
    elif queue <= 48 or (matrix.scales and matrix.scales.scaling == "blocks"):
        tile = ExpertTile(64, 128, depth, 4)
    elif gpu.hopper and queue > 64 and matrix.weight.shape[-1] > 1024:
        tile = ExpertTile(128, 256, depth, 4, warps=8)
    else:
        # Two programs share a processor: one multiplies while the other starts or ends.
        tile = ExpertTile(128, 128, depth, 3, warps=4 * element_bytes)
    stage_bytes = (tile.rows + tile.outputs) * tile.inputs * element_bytes
    return tile._replace(stages=min(tile.stages, gpu.shared_bytes // stage_bytes))


class Mixture:
    def __init__(self, setup: Setup, shape: Experts, gpu: Gpu) -> None:
        self._shape, self._held, self._gpu = shape, setup.held_experts, gpu
        padded, tasks = max(triton.next_power_of_2(shape.count), 4), setup.max_rows * shape.active
        self._logits = torch.empty(setup.max_rows, padded, device=setup.device)
        self._counts = torch.zeros(padded, dtype=torch.int32, device=setup.device)
        self._queues = self._counts.new_empty(len(self._held), setup.max_rows)
        self._shares = self._logits.new_empty(tasks)
        self._gated = torch.empty(tasks, shape.size, dtype=setup.dtype, device=setup.device)
        self._results = self._gated.new_empty(tasks, setup.spec.hidden_size)
        self._rooms: dict[tuple[object, ...], Rounded] = {}
        self._sizes: dict[str, Any] = {"PADDED_EXPERTS": padded, "ACTIVE": shape.active}

    def room(self, down: Tensor, scales: WeightScales) -> Rounded:
        """For the rounded inputs of every FP8 second product of this kind."""
        kind = scales.scaling, scales.fixed is None
        if kind not in self._rooms:
            self._rooms[kind] = Rounded.room(len(self._gated), down, scales)
        return self._rooms[kind]

    def launches(
        self, step: StepInputs, x: Tensor, inputs: Tensor | Rounded, router: Linear, gate_up: Linear, down: Linear,
        out: Tensor,
    ) -> list[Launch]:  # fmt: skip
        """The router reads `x`. The experts read `inputs`, which is the same, but rounded if they are FP8."""
        gpu, shape, width = self._gpu, self._shape, out.shape[1]
        rows, rounded, rounding = step.counts.rows, None, []
        if down.scales:
            rounded, tasks = self.room(down.weight, down.scales), step.size * shape.active
            rounding = [rowwise.rounding(gpu, step.counts.tasks, tasks, self._gated, rounded, down.scales)]
        return [
            multiply(gpu, rows, step.size, x, router, self._logits[:, : shape.count]),
            Launch(
                gpu, experts.route, (step.size,), rows, self._logits, self._counts, self._queues, self._shares,
                EXPERTS=shape.count, QUEUE=self._queues.stride(0), FIRST_HELD=self._held.start, HELD=len(self._held),
                NORMALIZE=shape.normalize, num_warps=1, **self._sizes,
            ),
            self._grouped(step.size, inputs, gate_up, self._gated),
            *rounding,
            self._grouped(step.size, rounded or self._gated, down, self._results),
            Launch(
                gpu, experts.combine, (step.size, triton.cdiv(width, COMBINED_LANES)),
                rows, self._results, self._shares, self._counts, out,
                WIDTH=width, LANES=COMBINED_LANES, **self._sizes,
            ),
        ]  # fmt: skip

    def _grouped(self, rows: int, x: Tensor | Rounded, matrix: Linear, out: Tensor) -> Launch:
        weight, _, gate, scales = matrix
        (count, outputs, inputs), tasks, factors = weight.shape, rows * self._shape.active, None
        if isinstance(x, Rounded):
            assert scales
            factors, x = x.factors(scales), x.values
        tile = choose_tile(self._gpu, tasks / self._shape.count, matrix)
        most_tiles = min(tasks, count + tasks // tile.rows) * triton.cdiv(outputs, tile.outputs)
        weights = weight.flatten(0, 1)
        if self._gpu.hopper:
            weights = TensorDescriptor.from_tensor(weights, [tile.outputs, tile.inputs])
        return Launch(
            self._gpu, experts.grouped, (most_tiles,), self._counts, self._queues, x, weights, factors, out,
            QUEUE=self._queues.stride(0), N=outputs, K=inputs, GATE=gate, SCALING=scales and scales.scaling,
            TM=tile.rows, TN=tile.outputs, TK=tile.inputs, STAGES=tile.stages, num_warps=tile.warps, **self._sizes,
        )  # fmt: skip
