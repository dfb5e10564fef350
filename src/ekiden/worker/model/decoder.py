"""The one decoder that every family shares."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ekiden.worker.kernels.ops import Backend, Matrix, QkNorm
from ekiden.worker.model.rope import rotation_table


@dataclass
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    qk_norm: QkNorm | None
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass
class Weights(Generic[Matrix]):
    embedding: Matrix
    layers: list[Layer[Matrix]]
    final_norm: Tensor
    head: Matrix


class Decoder(Generic[Matrix]):
    def __init__(self, ops: Backend[Matrix], weights: Weights[Matrix]) -> None:
        spec = ops.setup.spec
        self.ops, self.weights = ops, weights
        self.hidden = ops.buffer(spec.hidden_size)
        self._residual = ops.buffer(spec.hidden_size)
        self._delta = ops.buffer(spec.hidden_size)
        self._qkv = ops.buffer(spec.qkv_size)
        self._attended = ops.buffer(spec.heads * spec.head_dim)
        self._gated = ops.buffer(spec.mlp_size)
        self._rotations = rotation_table(spec.rope, spec.head_dim, ops.setup.max_positions, ops.setup.device)

    def forward(self) -> None:
        """From the step's tokens to `hidden`, ready for the head."""
        ops, hidden, residual, delta = self.ops, self.hidden, self._residual, self._delta
        ops.embed(self.weights.embedding, residual)
        for index, layer in enumerate(self.weights.layers):
            ops.add_norm(residual, delta if index else None, layer.attention_norm, hidden)
            ops.matmul(hidden, layer.qkv, self._qkv)
            ops.rope_write(self._qkv, self._rotations, layer.qk_norm, index)
            ops.attention(self._qkv, index, self._attended)
            ops.matmul(self._attended, layer.out, delta)
            ops.add_norm(residual, delta, layer.mlp_norm, hidden)
            ops.matmul(hidden, layer.gate_up, self._gated)
            ops.matmul(self._gated, layer.down, delta)
        ops.add_norm(residual, delta, self.weights.final_norm, hidden)
