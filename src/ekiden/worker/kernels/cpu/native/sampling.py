"""`mask`, `sample` and `score`: a few vector passes over a row of logits, and no sort."""

import math

import numpy as np

from ekiden.worker.kernels.cpu.native.exponential import LOG2_E, exp2
from ekiden.worker.kernels.cpu.native.pointers import Pointer, address_of, load_first, pointer_to, store_first
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.vectors import (
    Vector,
    bitmask,
    count_true,
    first,
    from_bitmask,
    greatest,
    lane,
    lane_numbers,
    maximum,
    splat,
    to_floats,
    total,
    where,
)
from ekiden.worker.kernels.cpu.program import LANES, Mask, Sample, Score
from ekiden.worker.kernels.ops import DRAW, NOT_FINITE

_DRAW_BYTES = DRAW.itemsize
_KEY, _TEMPERATURE, _TOP_P, _MIN_P, _TOP_K = (
    DRAW.fields[name][1]  # type: ignore[index]
    for name in ("key", "temperature", "top_p", "min_p", "top_k")
)
_MAX_NOISE = 23.0
_MAX_UNIFORM = 1 - 2.0**-24


@kernel
def mask(op: Mask, row: int, _: Task) -> None:
    logits, allowed = op.logits + op.rows[row] * op.stride, op.allowed + row * op.words
    for token in range(0, op.vocab, LANES):
        bits, left = allowed[token >> 5] >> (token & 31) if token >> 5 < op.words else 0, op.vocab - token
        store_first(logits + token, where(from_bitmask(bits), load_first(logits + token, left), -math.inf), left)


@inlined
def _logits_at(logits: Pointer, token: int, vocab: int) -> Vector:
    loaded = load_first(logits + token, vocab - token)
    return loaded if token + LANES <= vocab else where(first(vocab - token), loaded, -math.inf)


@kernel
def _likeliest(logits: Pointer, vocab: int) -> int:
    # Zero times a NaN or an infinity is NaN; -inf is allowed, so it is first lifted to zero.
    peak, poison = splat(-math.inf), splat(0.0)
    for token in range(0, vocab, LANES):
        part = _logits_at(logits, token, vocab)
        peak, poison = maximum(peak, part), poison + maximum(part, 0.0) * 0.0
    best = greatest(peak)
    if total(poison) != 0 or best == -math.inf:
        return NOT_FINITE
    token = 0
    while not bitmask(_logits_at(logits, token, vocab) == best):
        token += LANES
    while logits[token] != best:
        token += 1
    return token


@kernel
def _mass_above(logits: Pointer, vocab: int, floor: float, best: float, temperature: float) -> tuple[float, int]:
    """The sum of exp((logit - best) / temperature) over the logits greater than `floor`, and their number."""
    mass, number = 0.0, 0
    # Partial sums are moved to float64 often, or one large term would swallow many small ones.
    for start in range(0, vocab, 32 * LANES):
        partial = splat(0.0)
        for token in range(start, min(start + 32 * LANES, vocab), LANES):
            part = _logits_at(logits, token, vocab)
            above = part > floor
            partial = partial + where(above, exp2((part - best) / temperature * LOG2_E), 0.0)
            number += count_true(above)
        mass += total(partial)
    return mass, number


@inlined
def _ranks_below(logits: Pointer, token: int, other: int) -> bool:
    return bool(logits[token] < logits[other] or (logits[token] == logits[other] and token > other))


@kernel
def _sift(logits: Pointer, heap: Pointer, size: int, place: int, token: int) -> None:
    """Put a token at `place` or below, in a heap whose root ranks lowest."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _ranks_below(logits, heap[child + 1], heap[child]):
            child += 1
        if _ranks_below(logits, token, heap[child]):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = token


@kernel
def _select(logits: Pointer, vocab: int, heap: Pointer, size: int) -> None:
    """Fill the heap with the `size` likeliest tokens."""
    for token in range(size - 1, -1, -1):
        _sift(logits, heap, size, token, token)
    for start in range(size, vocab, LANES):
        if bitmask(_logits_at(logits, start, vocab) > logits[heap[0]]):
            for token in range(start, min(start + LANES, vocab)):
                if logits[token] > logits[heap[0]]:
                    _sift(logits, heap, size, np.int64(0), token)


@inlined
def _mix(x: Vector) -> Vector:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@kernel
def _gumbel_winner(
    logits: Pointer, vocab: int, floor: float, best: float, temperature: float, min_p: float, key: int
) -> int:
    """The token with the greatest z + noise among those whose logit exceeds `floor` and that pass `min_p`."""
    # The likeliest token has z = 0, and no noise is this low.
    winner, record = 0, np.float32(-3.0)
    for start in range(0, vocab, LANES):
        part = _logits_at(logits, start, vocab)
        z = (part - best) / temperature
        contenders = (part > floor) & (z > record - _MAX_NOISE)
        if not bitmask(contenders):
            continue
        bits = _mix(_mix((lane_numbers() + start) ^ key) + (key >> 32))
        uniforms = (to_floats(bits) + 0.5) * 2.0**-32
        # noise <= -log(uniform), so nearly all tokens are ruled out with no logarithm. The margin covers rounding.
        hopeful = bitmask(contenders & (uniforms < exp2((z - record) * LOG2_E) * 1.001))
        index = 0
        while hopeful >> index:
            if hopeful >> index & 1 and math.exp(lane(z, index)) >= min_p:
                uniform = min(lane(uniforms, index), np.float32(_MAX_UNIFORM))
                noisy = lane(z, index) - math.log(-math.log1p(-uniform))
                if noisy > record:
                    winner, record = start + index, noisy
            index += 1
    return winner


@inlined
def _draw(logits: Pointer, vocab: int, best: float, draw: int, heap: Pointer) -> int:
    temperature, top_p = pointer_to(draw + _TEMPERATURE, np.float32)[0], pointer_to(draw + _TOP_P, np.float32)[0]
    min_p, top_k = pointer_to(draw + _MIN_P, np.float32)[0], np.int64(pointer_to(draw + _TOP_K, np.int32)[0])
    floor = np.float32(-math.inf)
    if 0 < top_k < vocab:
        _select(logits, vocab, heap, top_k)
        floor = _just_below(logits, vocab, logits[heap[0]])
    allowed = top_p * _mass_above(logits, vocab, floor, best, temperature)[0] if top_p < 1 else math.inf
    while True:
        token = _gumbel_winner(logits, vocab, floor, best, temperature, min_p, pointer_to(draw + _KEY, np.int64)[0])
        floor = logits[token]
        # If top-p drops the winner, it drops every token that is no likelier.
        if top_p >= 1 or floor == best or _mass_above(logits, vocab, floor, best, temperature)[0] < allowed:
            return int(token)


@inlined
def _just_below(logits: Pointer, vocab: int, bound: float) -> float:
    """The greatest logit that is less than `bound`."""
    peak = splat(-math.inf)
    for token in range(0, vocab, LANES):
        part = _logits_at(logits, token, vocab)
        peak = maximum(peak, where(part < bound, part, -math.inf))
    below: float = greatest(peak)
    return below


@kernel
def sample(op: Sample, row: int, task: Task) -> None:
    logits, draw = op.logits + row * op.stride, address_of(op.draws) + row * _DRAW_BYTES
    token = _likeliest(logits, op.vocab)
    if token != NOT_FINITE and pointer_to(draw + _TEMPERATURE, np.float32)[0] > 0:
        token = _draw(logits, op.vocab, logits[token], draw, op.heaps + task.member * op.vocab)
    op.out[row] = token
    op.last_tokens[op.slots[row]] = max(token, 0)


@kernel
def score(op: Score, row: int, _: Task) -> None:
    logits, given = op.logits + op.rows[row] * op.stride, max(op.tokens[op.rows[row]], 0)
    logprobs, ids = op.logprobs + row * (1 + op.top), op.ids + row * (1 + op.top)
    best = logits[max(_likeliest(logits, op.vocab), 0)]
    normalizer = math.log(_mass_above(logits, op.vocab, np.float32(-math.inf), best, np.float32(1))[0])
    ids[0] = 1 + _mass_above(logits, op.vocab, logits[given], best, np.float32(1))[1]
    logprobs[0] = logits[given] - best - normalizer
    heap = ids + 1
    if op.top:
        _select(logits, op.vocab, heap, op.top)
    for size in range(op.top - 1, -1, -1):
        lowest = heap[0]
        _sift(logits, heap, size, np.int64(0), np.int64(heap[size]))
        heap[size], logprobs[1 + size] = lowest, logits[lowest] - best - normalizer
