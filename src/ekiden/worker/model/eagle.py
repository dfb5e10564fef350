"""An EAGLE-3 head: one layer that reads a token, and features of the position before, from its target or itself."""

import torch
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.core.spec.families import FAMILIES
from ekiden.core.spec.model import Linear
from ekiden.worker.kernels.ops import Backend, CachedLayer
from ekiden.worker.model.checkpoint import Source
from ekiden.worker.model.decoder import Decoder, Layer, Weights
from ekiden.worker.model.matrices import MatrixReader

LAYER = "model.layers.0"
# `t2d` marks the tokens that `d2t` lists.
EAGLE_FAMILY = FAMILIES["LlamaForCausalLM"]._replace(renames={r"^midlayer\.": f"{LAYER}."}, skipped=("t2d",))


class EagleHead[Matrix](Decoder[Matrix]):
    """`forward` finds each row's features in `residual`, and leaves there those for the next draft."""

    def __init__(self, ops: Backend[Matrix], weights: Weights[Matrix], feature_norm: Tensor, token_ids: Tensor) -> None:
        super().__init__(ops, weights)
        self.token_ids = token_ids  # the target's id for each output of the head
        self._feature_norm = feature_norm
        self._joined = ops.buffer(2 * ops.setup.spec.hidden_size)

    def forward(self) -> None:
        ops, layer = self.ops, self.weights.layers[0]
        embedded, features = self._joined.chunk(2, dim=1)
        assert self.weights.embedding is not None
        ops.embed(self.weights.embedding, self.delta)
        ops.add_norm(self.delta, None, layer.attention_norm, embedded)
        ops.add_norm(self.residual, None, self._feature_norm, features)
        self._layer(0, self._joined)
        ops.add_norm(self.residual, self.delta, self.weights.final_norm, self.hidden)


def load_eagle_head[Matrix](
    source: Source, ops: Backend[Matrix], target: Decoder[Matrix], taps: tuple[int, ...]
) -> EagleHead[Matrix]:
    """Also has the target compute the features."""
    spec, target_spec = ops.setup.spec, target.ops.setup.spec
    reader, size = MatrixReader(source, spec, ops.setup.dtype), spec.hidden_size

    def norm(name: str) -> Tensor:
        return source.take(f"{name}.weight", (size,)).float()

    def matrix(linear: Linear, ops: Backend[Matrix] = ops) -> Matrix:
        weight, scales = reader.read(linear)
        return ops.pack(weight, reader.bias(linear), linear.gated, scales)

    fuse = Linear("", {"fc": size}, len(taps) * target_spec.hidden_size, "fc.bias" in source.left(), only_whole=True)
    target.tap(taps, matrix(fuse, target.ops), size)
    embedding = target.weights.embedding
    if "embed_tokens.weight" in source.left() or size != target_spec.hidden_size:
        embedding = ops.pack(source.take("embed_tokens.weight", (target_spec.vocab_size, size)))
    linears = spec.linears(0)
    layer = Layer(
        attention_norm=norm(f"{LAYER}.input_layernorm"),
        qkv=matrix(linears["qkv"]._replace(inputs=2 * size)),
        qk_norm=None,
        out=matrix(linears["out"]),
        mlp_norm=norm(f"{LAYER}.post_attention_layernorm"),
        gate_up=matrix(linears["gate_up"]),
        down=matrix(linears["down"]),
        # Position 0 has no position before it, and heads are trained without it.
        cached=CachedLayer(*ops.setup.layout.places[0], first_key=1),
    )
    weights = Weights(embedding, [layer], norm("norm"), matrix(spec.head))
    token_ids = _token_ids(source, spec.vocab_size, target_spec.vocab_size).to(ops.setup.device)
    head = EagleHead(ops, weights, norm(f"{LAYER}.hidden_norm"), token_ids)
    if unused := sorted(source.left()):
        raise StartupError(f"an EAGLE-3 head has no use for tensor {unused[0]!r}")
    return head


def _token_ids(source: Source, count: int, vocab_size: int) -> Tensor:
    ids = torch.arange(count)
    if "d2t" in source.left() or (count != vocab_size and not source.is_random):
        ids += source.take_integers("d2t", (count,))
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < count:
        raise StartupError(f"tensor 'd2t' does not lead to distinct token ids below {vocab_size}")
    return ids
