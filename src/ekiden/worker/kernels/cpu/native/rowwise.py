"""The ops that take one row at a time."""

import math

from ekiden.worker.kernels.cpu.native.pages import in_page, qkv_head
from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    address_of,
    load_first,
    pair,
    prefetch_to_write,
    store,
    store_first,
)
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.tile import strip_index
from ekiden.worker.kernels.cpu.native.vectors import Vector, fma, splat, total
from ekiden.worker.kernels.cpu.program import LANES, PANEL, AddNorm, Embed, Gather, Heads, RopeWrite


@kernel
def embed(op: Embed, row: int) -> None:
    token = op.tokens[row] if op.tokens[row] >= 0 else op.last_tokens[-1 - op.tokens[row]]
    for index in range(op.width):
        op.out[row * op.width + index] = op.table[strip_index(token, index, op.width, PANEL, pair(op.table))]


@kernel
def gather(op: Gather, row: int) -> None:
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


@kernel
def add_norm(op: AddNorm, row: int) -> None:
    residual, delta, out = op.residual + row * op.width, op.delta + row * op.width, op.out + row * op.width
    if address_of(op.delta):
        for index in range(0, op.width, LANES):
            left = op.width - index
            store_first(residual + index, load_first(residual + index, left) + load_first(delta + index, left), left)
    scale = _inverse_rms(residual, op.width, op.eps)
    for index in range(0, op.width, LANES):
        left = op.width - index
        store_first(out + index, load_first(residual + index, left) * scale * load_first(op.weight + index, left), left)


@kernel
def rope_write(op: RopeWrite, row: int, rows: int) -> None:
    layer = op.layer
    # A decoding row's lines are cold, and plain stores would wait for them a few at a time.
    for head in range(layer.kv_heads):
        keys = _key_column(layer, row, head)
        for dim in range(0, layer.head_dim, pair(keys)):
            prefetch_to_write(keys + dim * layer.key_columns)
    rotation = op.rotations + layer.positions[row] * layer.head_dim
    for head in range(layer.heads + layer.kv_heads):
        norm = op.query_norm if head < layer.heads else op.key_norm
        _rotate(qkv_head(layer, row, head), layer.head_dim, rotation, norm, op.eps)
    ends_sequence = row + 1 == rows or layer.slots[row + 1] != layer.slots[row]
    for head in range(layer.kv_heads):
        _write(layer, row, head, ends_sequence)


@inlined
def _key_column(layer: Heads, row: int, head: int) -> Pointer:
    column = layer.positions[row] & (layer.key_columns - 1)
    return in_page(layer, layer.slots[row], head, layer.positions[row] - column) + column * pair(layer.keys)


@inlined
def _rotate(head: Pointer, head_dim: int, rotation: Pointer, norm: Pointer, eps: float) -> None:
    half = head_dim >> 1
    scale = _inverse_rms(head, head_dim, eps) if address_of(norm) else splat(1.0)
    for index in range(0, half, LANES):
        left = half - index
        low, high = load_first(head + index, left), load_first(head + (half + index), left)
        if address_of(norm):
            low = low * scale * load_first(norm + index, left)
            high = high * scale * load_first(norm + (half + index), left)
        cos, sin = load_first(rotation + index, left), load_first(rotation + (half + index), left)
        store_first(head + index, low * cos - high * sin, left)
        store_first(head + (half + index), high * cos + low * sin, left)


@inlined
def _write(layer: Heads, row: int, head: int, ends_sequence: bool) -> None:
    slot, position, together = layer.slots[row], layer.positions[row], pair(layer.keys)
    key, value = qkv_head(layer, row, layer.heads + head), qkv_head(layer, row, layer.heads + layer.kv_heads + head)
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
