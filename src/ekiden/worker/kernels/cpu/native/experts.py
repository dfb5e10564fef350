"""What `experts` does around its matmuls: choosing, sorting the rows by expert, and adding up the results."""

import math

from ekiden.worker.kernels.cpu.native.exponential import LOG2_E, exp2
from ekiden.worker.kernels.cpu.native.pointers import Pointer, load_first, store_first
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.vectors import first, fma, splat, total, where
from ekiden.worker.kernels.cpu.program import LANES, Choose, Combine, Sort


@kernel
def choose(op: Choose, row: int, _: Task) -> None:
    logits, chosen, weights = op.logits + row * op.experts, op.chosen + row * op.active, op.weights + row * op.active
    for rank in range(op.active):
        best = 0
        for expert in range(1, op.experts):
            if logits[expert] > logits[best]:
                best = expert
        chosen[rank], weights[rank] = best, logits[best]
        logits[best] = -math.inf
    peak = weights[0]
    mass = _exponentiate(weights, op.active, peak)
    if not op.normalize:
        mass += _exponentiate(logits, op.experts, peak)
    for rank in range(op.active):
        weights[rank] /= mass


@inlined
def _exponentiate(logits: Pointer, count: int, peak: float) -> float:
    """In place. Returns the sum."""
    sums = splat(0.0)
    for index in range(0, count, LANES):
        left = count - index
        part = where(first(left), exp2((load_first(logits + index, left) - peak) * LOG2_E), 0.0)
        store_first(logits + index, part, left)
        sums = sums + part
    mass: float = total(sums)
    return mass


@kernel
def sort(op: Sort, task: Task) -> None:
    choices = task.rows * op.active
    for expert in range(op.experts):
        op.ends[expert] = 0
    for choice in range(choices):
        expert = op.chosen[choice] - op.first_expert
        if 0 <= expert < op.experts:
            op.ends[expert] += 1
    start = blocks = 0
    for expert in range(op.experts):
        end = start + op.ends[expert]
        for place in range(start, end, op.block_rows):
            block = op.blocks + 3 * blocks
            block[0], block[1], block[2] = expert, place, min(place + op.block_rows, end)
            blocks += 1
        op.ends[expert], start = start, end
    for choice in range(choices):
        expert, op.places[choice] = op.chosen[choice] - op.first_expert, -1
        if 0 <= expert < op.experts:
            place = op.ends[expert]
            op.places[choice], op.sources[place], op.ends[expert] = place, choice // op.active, place + 1
    op.counts[0], op.counts[1] = start, blocks


@kernel
def combine(op: Combine, row: int, _: Task) -> None:
    for index in range(0, op.width, LANES):
        sums, left = splat(0.0), op.width - index
        for choice in range(row * op.active, (row + 1) * op.active):
            place = op.places[choice]
            result = load_first(op.results + (place * op.width + index), left) if place >= 0 else splat(0.0)
            sums = fma(result, op.weights[choice], sums)
        store_first(op.out + (row * op.width + index), sums, left)
