"""The ops that take one row at a time."""

import math

import numpy as np

from ekiden.worker.kernels.cpu.native.compression import plain_panel
from ekiden.worker.kernels.cpu.native.dtypes import ROUNDER
from ekiden.worker.kernels.cpu.native.pages import in_page, qkv_head
from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    address_of,
    as_floats,
    is_quantized,
    load,
    load_first,
    pair,
    prefetch_to_write,
    retyped,
    store,
    store_first,
)
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import strip_index
from ekiden.worker.kernels.cpu.native.vectors import Vector, absolute, fma, greatest, maximum, splat, total
from ekiden.worker.kernels.cpu.program import (
    GAP,
    GROUP,
    GROUP_STRIDE,
    LANES,
    PANEL,
    AddNorm,
    Embed,
    Gather,
    Heads,
    Quantize,
    RopeWrite,
    rounded_stride,
)
from ekiden.worker.kernels.ops import LEAST_PEAK

_rounded_stride = inlined(rounded_stride)


@kernel
def embed(op: Embed, row: int, task: Task) -> None:
    token = op.tokens[row] if op.tokens[row] >= 0 else op.last_tokens[-1 - op.tokens[row]]
    out, (number, column) = op.out + row * op.width, divmod(token, PANEL)
    panel = plain_panel(op.panels + number, op.width, op.expanded + task.member * PANEL * op.width)
    for index in range(op.width):
        out[index] = panel[strip_index(column, index, op.width, PANEL, pair(panel))]
    for index in range(0, op.width, LANES):
        store_first(out + index, load_first(out + index, op.width - index) * op.scale, op.width - index)


@kernel
def gather(op: Gather, row: int, _: Task) -> None:
    source, out = op.source + op.rows[row] * op.width, op.out + row * op.width
    for index in range(op.width):
        out[index] = source[index]


@inlined
def _inverse_rms(x: Pointer, width: int, eps: float) -> Vector:
    squares = splat(0.0)
    for index in range(0, width, LANES):
        part = load_first(x + index, width - index)
        squares = fma(part, part, squares)
    return splat(1.0 / math.sqrt(total(squares) / width + eps))


@inlined
def _norm_scale(x: Pointer, width: int, weight: Pointer, eps: float) -> Vector:
    return _inverse_rms(x, width, eps) if address_of(weight) else splat(1.0)


@inlined
def _load_normed(x: Pointer, index: int, size: int, scale: Vector, weight: Pointer) -> Vector:
    """With no weight there is no norm."""
    part = load_first(x + index, size)
    return part * scale * load_first(weight + index, size) if address_of(weight) else part


@kernel
def add_norm(op: AddNorm, row: int, _: Task) -> None:
    residual, delta, out = op.residual + row * op.width, op.delta + row * op.width, op.out + row * op.out_stride
    if address_of(op.delta):
        scale = _norm_scale(delta, op.width, op.delta_weight, op.eps)
        for index in range(0, op.width, LANES):
            left = op.width - index
            added = _load_normed(delta, index, left, scale, op.delta_weight)
            store_first(residual + index, load_first(residual + index, left) + added, left)
    scale = _norm_scale(residual, op.width, op.weight, op.eps)
    for index in range(0, op.width, LANES):
        left = op.width - index
        store_first(out + index, _load_normed(residual, index, left, scale, op.weight), left)


@kernel
def quantize(op: Quantize, row: int, _: Task) -> None:
    """Each group has its own scale, so that an outlier costs only its neighbours their precision."""
    groups = (op.width + GROUP - 1) // GROUP
    x, out, sums = op.x + row * op.width, op.out + row * _rounded_stride(op.width), splat(0.0)
    # Two passes, because the CPU overlaps short chains better than long ones.
    for group in range(groups):
        peaks, start = splat(LEAST_PEAK), group * GROUP
        for index in range(start, start + GROUP, LANES):
            peaks = maximum(peaks, absolute(load_first(x + index, op.width - index)))
        as_floats(out + group * GROUP_STRIDE)[0] = greatest(peaks) * np.float32(1 / 127)
    for group in range(groups):
        scale, start, in_group = as_floats(out + group * GROUP_STRIDE)[0], group * GROUP, splat(0.0)
        for index in range(0, GROUP, LANES):
            steps = load_first(x + (start + index), op.width - start - index) * (np.float32(1) / scale)
            store(out + (group * GROUP_STRIDE + GAP + index), steps)
            in_group = in_group + ((steps + ROUNDER) - ROUNDER)
        sums = fma(in_group, scale, sums)
    # A NaN or an infinity leaves a NaN here, and so in every product of the row.
    as_floats(out + groups * GROUP_STRIDE)[0] = total(sums * -128.0)


@kernel
def rope_write(op: RopeWrite, row: int, task: Task) -> None:
    layer = op.layer
    # A decoding row's lines are cold, and plain stores would wait for them a few at a time.
    for head in range(layer.kv_heads):
        keys = _key_column(layer, row, head)
        for dim in range(0, layer.head_dim, pair(layer.qkv)):
            prefetch_to_write(keys + dim * layer.key_columns)
    rotation = op.rotations + layer.positions[row] * layer.head_dim
    for head in range(layer.heads + layer.kv_heads):
        norm = op.query_norm if head < layer.heads else op.key_norm
        _rotate(qkv_head(layer, row, head), layer.head_dim, rotation, norm, op.eps)
    ends_sequence = row + 1 == task.rows or layer.slots[row + 1] != layer.slots[row]
    for head in range(layer.kv_heads):
        _write(op, row, head, ends_sequence)


@inlined
def _key_column(layer: Heads, row: int, head: int) -> Pointer:
    column = layer.positions[row] & (layer.key_columns - 1)
    return in_page(layer, layer.slots[row], head, layer.positions[row] - column) + column * pair(layer.qkv)


@inlined
def _rotate(head: Pointer, head_dim: int, rotation: Pointer, norm: Pointer, eps: float) -> None:
    half = head_dim >> 1
    scale = _norm_scale(head, head_dim, norm, eps)
    for index in range(0, half, LANES):
        left = half - index
        low, high = _load_normed(head, index, left, scale, norm), _load_normed(head, half + index, left, scale, norm)
        cos, sin = load_first(rotation + index, left), load_first(rotation + (half + index), left)
        store_first(head + index, low * cos - high * sin, left)
        store_first(head + (half + index), high * cos + low * sin, left)


@inlined
def _as_cached(layer: Heads, row: int, head: int, scale: float) -> Pointer:
    """Round a head to the cache's type, in place."""
    source = qkv_head(layer, row, head)
    cached = retyped(source, layer.keys)
    if is_quantized(cached):
        for dim in range(0, layer.head_dim, LANES):
            store(cached + dim, load(source + dim) / scale)
    return cached


@inlined
def _write(op: RopeWrite, row: int, head: int, ends_sequence: bool) -> None:
    layer = op.layer
    slot, position, together = layer.slots[row], layer.positions[row], pair(layer.qkv)
    key = _as_cached(layer, row, layer.heads + head, op.key_scale)
    value = _as_cached(layer, row, layer.heads + layer.kv_heads + head, op.value_scale)
    keys, in_pair = _key_column(layer, row, head), position & (together - 1)
    for dim in range(0, layer.head_dim, together):
        for index in range(together):
            keys[dim * layer.key_columns + index] = key[dim + index]
    values = in_page(layer, slot, layer.kv_heads + head, position - in_pair)
    if ends_sequence and not in_pair:
        # Attention reads whole pairs, and a weight of zero would not cancel a stale NaN in the second place.
        for index in range(0, layer.head_dim * together, LANES):
            store(values + index, splat(0.0))
    for dim in range(layer.head_dim):
        values[dim * together + in_pair] = value[dim]
