"""Sampling and logprobs without a sort. Each row is reduced in one fixed order by programs of its own."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ekiden.worker.kernels import ops
from ekiden.worker.kernels.cuda.launch import INTERPRETED, await_inputs

NOT_FINITE = tl.constexpr(ops.NOT_FINITE)
INF = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)
# A row's words: those of `ops.DRAW` (key, temperature, top_p, min_p, top_k), its cell, and a place in `host_tokens`.
DRAW_WORDS = tl.constexpr(8)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """One instruction, which the interpreter lacks. The exact logarithm would be most of the cost of sampling."""
    if INTERPRETED:
        return tl.log(x)
    return libdevice.fast_logf(x)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(draw: tl.tensor, token: tl.tensor) -> tl.tensor:
    low, high = tl.load(draw).to(tl.uint32, bitcast=True), tl.load(draw + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(token.to(tl.uint32) ^ low) + high)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    exponential = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5))))), -_log(1 - u))
    return -_log(exponential)


@triton.jit
def _setting(draw: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(draw + WORD).to(tl.float32, bitcast=True)


@triton.jit
def _winner(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, NO_TOKEN))


@triton.jit
def _load(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = first + tl.arange(0, LANES)
    return tl.load(row + token, token < VOCAB, -INF), token


@triton.jit(do_not_specialize=["words"])
def mask(
    logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor, words: tl.tensor, VOCAB: tl.constexpr, STRIDE: tl.constexpr,
    LANES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Rule out the tokens of one stretch of a row whose bits are not set. A row of `allowed` is `words` long."""
    index, token = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    await_inputs(EARLY)
    word = tl.load(allowed + index * words + token // 32, token // 32 < words, 0)
    ruled_out = (token < VOCAB) & ((word >> token % 32) & 1 == 0)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * STRIDE + token, -INF, ruled_out)


@triton.jit
def scan(
    logits: tl.tensor, draws: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr, STRIDE: tl.constexpr,
    LANES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Summarize one stretch of a row: its greatest logit, and its unfiltered winner with that token's lead."""
    index, stretch = tl.program_id(0), tl.program_id(1)
    await_inputs(EARLY)
    draw = draws + index * DRAW_WORDS
    x, token = _load(logits + index.to(tl.int64) * STRIDE, stretch * LANES, VOCAB, LANES)
    x = tl.where(x == x, x, INF)
    peak, temperature = tl.max(x), _setting(draw, 2)
    x -= tl.where(tl.abs(peak) < INF, peak, 0.0)
    if temperature > 0:
        x = x / temperature + _noise(draw, token)
    lead, winner = _winner(x, token)
    summary = summaries + (index * tl.num_programs(1) + stretch) * 3
    tl.store(summary, peak)
    tl.store(summary + 1, lead)
    tl.store(summary + 2, winner.to(tl.float32))


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """The float32 with this place among all floats, from minus to plus infinity."""
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _count_from(row: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((LANES,), tl.int32)
    for first in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x, token = _load(row, first, VOCAB, LANES)
        counts += ((x >= floor) & (token < VOCAB)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _top_k_floor(row: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A value that the k greatest logits reach, and beside their ties no other."""
    lane_peaks = tl.full((LANES,), -INF, tl.float32)
    for first in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        lane_peaks = tl.maximum(lane_peaks, _load(row, first, VOCAB, LANES)[0])
    # The k-th lane's peak is found in registers. It is a lower bound, and for a small k mostly the answer.
    low, high = tl.full((), -0x7F800001, tl.int64), tl.full((), 0x7F800000, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        enough = tl.sum((lane_peaks >= _float_at(middle)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    count, high = _count_from(row, _float_at(low), VOCAB, LANES), tl.full((), 0x7F800000, tl.int64)
    stride = tl.full((), 1 << 16, tl.int64)
    while (count > k) & (high - low > 1):
        middle = tl.minimum(low + stride, (low + high) >> 1)
        found = _count_from(row, _float_at(middle), VOCAB, LANES)
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle)
        count, stride = tl.where(found >= k, found, count), tl.minimum(stride * 4, high - low)
    return _float_at(low)


@triton.jit
def _in_nucleus(
    row: tl.tensor, logit: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor, top_p: tl.tensor,
    VOCAB: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    above, total = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    for first in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x, _ = _load(row, first, VOCAB, LANES)
        weight = tl.where(x >= floor, tl.exp((x - peak) / temperature), 0.0)
        above, total = above + tl.where(x > logit, weight, 0.0), total + weight
    return tl.sum(above) < top_p * tl.sum(total)


@triton.jit
def _filter(
    row: tl.tensor, draw: tl.tensor, token: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A winner that is kept is also the winner among the kept. One that is not rules out all logits up to its own."""
    temperature, top_p, min_p, top_k = _setting(draw, 2), _setting(draw, 3), _setting(draw, 4), tl.load(draw + 5)
    floor = tl.full((), -INF, tl.float32)
    if top_k > 0:
        floor = _top_k_floor(row, top_k, VOCAB, LANES)
    least_z = tl.where(min_p > 0, tl.log(tl.maximum(min_p, 1e-37)), -INF)
    searching = tl.full((), True, tl.int1)
    while searching:
        logit = tl.load(row + token)
        kept = (logit >= floor) & ((logit - peak) / temperature >= least_z)
        if kept & (top_p < 1) & (logit < peak):
            kept = _in_nucleus(row, logit, floor, peak, temperature, top_p, VOCAB, LANES)
        searching = ~kept & (logit < peak)
        if searching:
            leads, winners = tl.full((LANES,), -INF, tl.float32), tl.zeros((LANES,), tl.int32)
            for first in range(0, VOCAB, LANES):
                x, candidate = _load(row, first, VOCAB, LANES)
                z = (x - peak) / temperature
                allowed = (x > logit) & (x >= floor) & ((z >= least_z) | (x == peak))
                lead = tl.where(allowed, z + _noise(draw, candidate), -INF)
                leads, winners = tl.maximum(leads, lead), tl.where(lead > leads, candidate, winners)
            token = _winner(leads, winners)[1]
    return token


@triton.jit
def choose(
    logits: tl.tensor, draws: tl.tensor, summaries: tl.tensor, tokens: tl.tensor, last_tokens: tl.tensor,
    host_tokens: tl.tensor, VOCAB: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr,
    PADDED_STRETCHES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    STRETCHES: tl.constexpr = (VOCAB + LANES - 1) // LANES
    index, stretch = tl.program_id(0), tl.arange(0, PADDED_STRETCHES)
    await_inputs(EARLY)
    draw, summary = draws + index * DRAW_WORDS, summaries + (index * STRETCHES + stretch) * 3
    peaks, leads = tl.load(summary, stretch < STRETCHES, -INF), tl.load(summary + 1, stretch < STRETCHES, -INF)
    winners = tl.load(summary + 2, stretch < STRETCHES, 0.0).to(tl.int32)
    peak, token = _winner(peaks, winners)
    temperature = _setting(draw, 2)
    if tl.abs(peak) == INF:
        token = tl.full((), NOT_FINITE, tl.int32)
    elif temperature > 0:
        token = _winner((peaks - peak) / temperature + leads, winners)[1]
        token = _filter(logits + index.to(tl.int64) * STRIDE, draw, token, peak, VOCAB, LANES)
    tl.store(tokens + index, token)
    tl.store(last_tokens + tl.load(draw + 6), tl.maximum(token, 0))
    tl.store(host_tokens + tl.load(draw + 7) + index, token)


@triton.jit(do_not_specialize=["top"])
def score(
    logits: tl.tensor, tokens: tl.tensor, rows: tl.tensor, logprobs: tl.tensor, ids: tl.tensor, top: tl.tensor,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr, PADDED_STRETCHES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    index, out = tl.load(rows + tl.program_id(0)), tl.program_id(0) * (top + 1)
    row = logits + index.to(tl.int64) * STRIDE
    given = tl.load(row + tl.maximum(tl.load(tokens + index), 0))
    lane = tl.arange(0, LANES)
    bests, best_tokens, greater = tl.full((LANES,), -INF, tl.float32), lane, tl.zeros((LANES,), tl.int32)
    for first in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x, token = _load(row, first, VOCAB, LANES)
        bests, best_tokens = tl.maximum(bests, x), tl.where(x > bests, token, best_tokens)
        greater += (x > given).to(tl.int32)
    peak, weights = tl.max(bests), tl.zeros((LANES,), tl.float32)
    for first in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        weights += tl.exp(_load(row, first, VOCAB, LANES)[0] - peak)
    log_total = tl.log(tl.sum(weights))
    tl.store(logprobs + out, given - peak - log_total)
    tl.store(ids + out, 1 + tl.sum(greater))
    for place in range(1, top + 1):
        best, best_token = _winner(bests, best_tokens)
        tl.store(logprobs + out + place, best - peak - log_total)
        tl.store(ids + out + place, best_token)
        # The winner's lane gets its runner-up.
        others = best_token % LANES + LANES * tl.arange(0, PADDED_STRETCHES)
        rivals = tl.load(row + others, others < VOCAB, -INF)
        behind = (rivals < best) | ((rivals == best) & (others > best_token))
        runner_up, runner_token = _winner(tl.where(behind, rivals, -INF), tl.where(behind, others, NO_TOKEN))
        won = lane == best_token % LANES
        bests, best_tokens = tl.where(won, runner_up, bests), tl.where(won, runner_token, best_tokens)
