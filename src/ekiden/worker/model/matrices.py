"""Reading a matrix of the decoder from its modules, whole or quantized."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.model import Linear
from ekiden.core.spec.quantization import BLOCK, MODELOPT_FILE
from ekiden.worker.kernels.ops import FP8, FP8_MAX, Scales
from ekiden.worker.model.checkpoint import Cut, Source, apply_cut
from ekiden.worker.model.quantize import quantize

# Random weights keep the inputs of every matrix well below 32.
RANDOM_INPUT_SCALE = 32 / FP8_MAX


class Part(NamedTuple):
    weight: Tensor
    scales: Scales | None = None


class MatrixReader:
    def __init__(self, source: Source, spec: ModelSpec, dtype: torch.dtype) -> None:
        self._source, self._spec, self._dtype = source, spec, dtype

    def read(self, linear: Linear) -> Part:
        """What is stored decides, not the config's list of modules, which publishers spell in many ways."""
        parts = [self.round(self.take(*tensor), linear) for tensor in self._tensors(linear)]
        if linear.only_whole or any(part.scales is None for part in parts):
            parts = [Part(self.widen(part)) for part in parts]
        outputs = sum(map(len, _rows(linear)))
        shape = (len(_held(linear)), outputs, -1) if linear.experts else (outputs, -1)
        weight = _join([part.weight for part in parts]).view(shape)
        if not (scales := [part.scales for part in parts if part.scales]):
            return Part(weight)
        # The parts read the same inputs, or are experts that may; no input that was foreseen saturates the largest.
        input_scale = max((each.input for each in scales if each.input), default=None)
        return Part(weight, Scales(_join([each.weight for each in scales]).view(shape), input_scale))

    def bias(self, linear: Linear) -> Tensor | None:
        if not linear.bias:
            return None
        modules = zip(linear.modules().items(), _rows(linear), strict=True)
        bias = _join([self._source.take(f"{module}.bias", (size,), [[rows]]) for (module, size), rows in modules])
        return None if linear.drops_bias else bias

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Part:
        """One tensor as it is stored."""
        weight, scheme = self._source.take(name, shape, cut), self._spec.quantization
        if weight.dtype != FP8:
            return Part(weight)
        if scheme is None or scheme.at_load:
            raise StartupError(f"tensor {name!r} is {FP8}, but no quantization_config or {MODELOPT_FILE} says so")
        *experts, outputs, inputs = shape
        together = scheme.rows_per_scale(outputs)
        # Despite its name, Qwen's is a factor like the others.
        scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in self._source.left() else f"{name}_scale"
        scales = self._source.take_scale(
            scale_name, (*experts, math.ceil(outputs / together), scheme.scales_in(inputs))
        )
        by_row = scales.repeat_interleave(together, -2)[..., :outputs, :]
        if cut:
            [columns] = cut[-1]
            blocks = (
                range(columns.start // BLOCK, math.ceil(columns.stop / BLOCK)) if by_row.shape[-1] > 1 else range(1)
            )
            cut = [*cut[:-1], [blocks]]
        input_scale = self.scalar(f"{name.removesuffix('.weight')}.input_scale") if scheme.static_inputs else None
        return Part(weight, Scales(apply_cut(by_row, cut), input_scale))

    def round(self, part: Part, linear: Linear) -> Part:
        """Quantize a part of this matrix, if that is left to the loader."""
        scheme = self._spec.quantization
        if not (scheme and (scheme.at_load or self._source.is_random) and self._spec.is_quantized(linear)):
            return part
        weight, scales = quantize(part.weight, scheme)
        return Part(weight, Scales(scales, RANDOM_INPUT_SCALE if scheme.static_inputs else None))

    def widen(self, part: Part) -> Tensor:
        return part.scales.widen(part.weight).to(self._dtype) if part.scales else part.weight

    def scalar(self, name: str) -> float:
        scale = float(self._source.take_scale(name, ()))
        if not 0 < scale < math.inf:
            raise StartupError(f"tensor {name!r} is {scale}; a scale must be finite and above 0")
        return scale

    def _tensors(self, linear: Linear) -> list[tuple[str, tuple[int, ...], Cut]]:
        rows, columns = _rows(linear), [linear.columns or range(linear.inputs)]
        # Transformers 5 can save all experts in one tensor.
        fused = f"{linear.parent}.{'gate_up_proj' if linear.gated else 'down_proj'}"
        if linear.experts and (fused in self._source.left() or self._source.is_random):
            size = linear.outputs // len(rows)
            stacked = [range(at * size + part.start, at * size + part.stop) for at, part in enumerate(rows)]
            return [(fused, (linear.experts, linear.outputs, linear.inputs), [[_held(linear)], stacked, columns])]
        return [
            (f"{module}.weight", (size, linear.inputs), [[kept], columns])
            for expert in _held(linear)
            for (module, size), kept in zip(linear.modules(expert).items(), rows, strict=True)
        ]


def _rows(linear: Linear) -> tuple[range, ...]:
    return linear.rows or tuple(map(range, linear.parts.values()))


def _held(linear: Linear) -> range:
    return linear.held or range(max(linear.experts, 1))


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
