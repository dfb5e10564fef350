"""Has the launches that make a buffer take on the op that reads it, where that changes no bit.

A launch that can do so ends in two arguments: the buffer that it makes, and a slot for the further work.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ekiden.worker.kernels.cuda.attention import attend, join
from ekiden.worker.kernels.cuda.fp8 import Rounded, WeightScales
from ekiden.worker.kernels.cuda.hopper.attention import attend_wide
from ekiden.worker.kernels.cuda.hopper.many_rows import many_rows
from ekiden.worker.kernels.cuda.hopper.matmul import preloading
from ekiden.worker.kernels.cuda.launch import Launch
from ekiden.worker.kernels.cuda.rowwise import add_norm
from ekiden.worker.kernels.cuda.step import Part
from ekiden.worker.kernels.ops import SCALE_BLOCK

_ATTENTION = (attend, attend_wide, join)


def _makers(part: Part, buffer: Tensor, kernels: Sequence[Any]) -> list[Launch]:
    """The part's last launches, as far as they are of these kernels and make the buffer."""
    latest_first = (launch for _, launch in reversed(part))
    return list(takewhile(lambda launch: launch.kernel in kernels and launch.args[-2] is buffer, latest_first))


def _redirect(launch: Launch, out: Tensor | None, further: object, **options: Any) -> None:
    launch.args, launch.options = (*launch.args[:-2], out, further), launch.options | options


def absorb_rope_write(part: Part, qkv: Tensor, tables: tuple[Any, ...], head_dim: int, **sizes: int) -> bool:
    """Have the product that makes `qkv` rotate and cache its heads, if each of its programs holds just one."""
    for product in _makers(part, qkv, [preloading]):
        if product.options["TN"] == head_dim:
            _redirect(product, qkv, tables, **sizes)
            return True
    return False


def absorb_addition(part: Part, delta: Tensor, residual: Tensor) -> bool:
    """Have the product that makes `delta` add it to `residual` instead."""
    # In float32, an atomic sum would flush the smallest numbers to zero.
    products = _makers(part, delta, [many_rows]) if delta.dtype != torch.float32 else []
    for product in products:
        _redirect(product, residual, None, ADD=True, STRIDE=residual.stride(0))
    return bool(products)


def absorb_rounding(part: Part, x: Tensor, rounded: Rounded, scales: WeightScales, keep: bool) -> bool:
    """Have what makes `x` round it to FP8, and unless told to `keep` it, not store it."""
    if norms := _makers(part, x, [add_norm]):
        _redirect(norms[0], x if keep else None, rounded.target(scales), SCALING=scales.scaling)
        return True
    makers = _makers(part, x, [many_rows, *_ATTENTION])
    # The other kernels hold only some of a row, and write no padding.
    if keep or rounded.values.shape != x.shape or not all(_can_round(maker, rounded, scales) for maker in makers):
        return False
    for maker in makers:
        _redirect(maker, x, rounded.target(scales))
    return bool(makers)


def _can_round(maker: Launch, rounded: Rounded, scales: WeightScales) -> bool:
    if maker.kernel is many_rows:
        return scales.fixed is not None and maker.args[1].base.data_ptr() != rounded.values.data_ptr()
    return scales.fixed is not None or (scales.scaling == "blocks" and maker.options["DIM"] == SCALE_BLOCK)
