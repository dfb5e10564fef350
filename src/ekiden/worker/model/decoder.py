"""The one decoder that every family shares."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ekiden.worker.kernels.ops import Backend, Cache, CachedLayer, QkNorm
from ekiden.worker.model.rope import rotation_table


class BranchNorms(NamedTuple):
    """For what attention and the MLP add to the residual stream."""

    attention: Tensor | None = None
    mlp: Tensor | None = None


@dataclass
class Layer[Matrix]:
    attention_norm: Tensor
    qkv: Matrix
    qk_norm: QkNorm | None
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    cached: CachedLayer
    router: Matrix | None = None  # with one, `gate_up` and `down` hold all experts
    branch_norms: BranchNorms = BranchNorms()  # noqa: RUF009 (immutable)


@dataclass
class Weights[Matrix]:
    embedding: Matrix | None  # only the first stage of a pipeline has it
    layers: list[Layer[Matrix]]
    final_norm: Tensor | None  # and only the last has this
    head: Matrix


class Decoder[Matrix]:
    def __init__(self, ops: Backend[Matrix], weights: Weights[Matrix]) -> None:
        spec = ops.setup.spec
        self.ops, self.weights = ops, weights
        self.hidden = ops.buffer(spec.hidden_size)
        self.residual = ops.buffer(spec.hidden_size)
        self.delta = ops.buffer(spec.hidden_size)
        self._qkv = ops.buffer(spec.qkv_size)
        self._attended = ops.buffer(spec.heads * spec.head_dim)
        self._gated = ops.buffer(spec.mlp_size)
        positions, device = ops.setup.max_positions, ops.setup.device
        tables = {rope: rotation_table(rope, spec.head_dim, positions, device) for rope in set(spec.ropes)}
        self._rotations = [tables[rope] for rope in spec.ropes]
        self._taps: list[tuple[int, Tensor]] = []  # a layer, and where its output goes

    def tap(self, layers: tuple[int, ...], fuse: Matrix, width: int) -> None:
        """Have `forward` also leave `features`: the outputs of these layers, side by side, times `fuse`."""
        self._fuse, self.features = fuse, self.ops.buffer(width)
        self._tapped = self.ops.buffer(len(layers) * self.ops.setup.spec.hidden_size)
        self._taps = list(zip(layers, self._tapped.chunk(len(layers), dim=1), strict=True))

    def record(self, cache: Cache) -> None:
        self.ops.record(self.forward, cache, self.weights.head)

    def forward(self) -> None:
        """From the step's tokens to `hidden`, ready for the head. Between stages, `residual` is what is passed on."""
        ops, layers = self.ops, self.weights.layers
        if self.weights.embedding is not None:
            ops.embed(self.weights.embedding, self.residual)
        ops.add_norm(self.residual, None, layers[0].attention_norm, self.hidden)
        next_norms = [*(layer.attention_norm for layer in layers[1:]), self.weights.final_norm]
        for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
            # A later stage of a pipeline, or a drafting head, reads every row.
            self._layer(index, self.hidden, next_norm is not None and layer is layers[-1] and not self._taps)
            ops.add_norm(self.residual, self.delta, next_norm, self.hidden, layer.branch_norms.mlp)
            for out in (out for tapped, out in self._taps if tapped == index):
                ops.add_norm(self.residual, None, None, out)
        if self._taps:
            ops.matmul(self._tapped, self._fuse, self.features)

    def _layer(self, index: int, normed: Tensor, only_for_logits: bool = False) -> None:
        """Leaves in `delta` what the MLP has yet to add to `residual`."""
        ops, layer, hidden, delta = self.ops, self.weights.layers[index], self.hidden, self.delta
        ops.matmul(normed, layer.qkv, self._qkv)
        ops.rope_write(self._qkv, self._rotations[index], layer.qk_norm, layer.cached)
        ops.attention(self._qkv, layer.cached, self._attended)
        if only_for_logits:
            ops.keep_wanted(self._attended, self.residual)
        ops.matmul(self._attended, layer.out, delta)
        self._branch_ended()
        ops.add_norm(self.residual, delta, layer.mlp_norm, hidden, layer.branch_norms.attention)
        self._mlp(layer)
        self._branch_ended()

    def _mlp(self, layer: Layer[Matrix]) -> None:
        mlp(self.ops, layer, self.hidden, self._gated, self.delta)

    def _branch_ended(self) -> None:
        """Attention or the MLP has left its result in `delta`."""


def mlp[Matrix](ops: Backend[Matrix], layer: Layer[Matrix], x: Tensor, gated: Tensor, out: Tensor) -> None:
    if layer.router is None:
        ops.matmul(x, layer.gate_up, gated)
        ops.matmul(gated, layer.down, out)
    else:
        ops.experts(x, layer.router, layer.gate_up, layer.down, out)
