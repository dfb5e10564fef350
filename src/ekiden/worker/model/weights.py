"""From Hugging Face's tensor names to the decoder's weights."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.core.ranks.split import Shard, Split, shard_of
from ekiden.core.spec.model import Linear, ModelSpec
from ekiden.worker.kernels.ops import Backend, CachedLayer, QkNorm
from ekiden.worker.model.checkpoint import Source
from ekiden.worker.model.decoder import BranchNorms, Layer, Weights
from ekiden.worker.model.matrices import MatrixReader, Part

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# The scales of cached keys and values, as compressed-tensors, ModelOpt and AutoFP8 name them.
CACHE_SCALES = (("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",))


def load_weights[Matrix](
    source: Source,
    ops: Backend[Matrix],
    progress: Callable[[int, int], None],
    share: tuple[ModelSpec, Shard] | None = None,
) -> Weights[Matrix]:
    """`share` is the whole model and the part of it to load, if `ops` is set up for only that part."""
    spec, shard = share or (ops.setup.spec, shard_of(ops.setup.spec, Split(), 0))
    reader = MatrixReader(source, spec, ops.setup.dtype)
    embedding, head = _load_ends(source, reader, ops, spec, shard)
    layers = []
    for index in shard.layers:
        layers.append(_load_layer(source, reader, ops, spec, shard, index))
        progress(len(layers), len(shard.layers))
    final_norm = None
    if shard.layers.stop == spec.layers:
        final_norm = source.take("model.norm.weight", (spec.hidden_size,)).float() + spec.norm_offset
    return Weights(embedding, layers, final_norm, head)


def refuse_unused(spec: ModelSpec, names: Iterable[str]) -> None:
    # Old exports store RoPE's frequencies, which follow from the config.
    if unused := sorted(name for name in names if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(f"{spec.architecture} with this config.json has no use for tensor {unused[0]!r}{more}")


def _load_ends[Matrix](
    source: Source, reader: MatrixReader, ops: Backend[Matrix], spec: ModelSpec, shard: Shard
) -> tuple[Matrix | None, Matrix]:
    """The embedding table, on the first stage, and the head."""

    def rows(name: str, kept: range = range(spec.vocab_size)) -> Tensor:
        cut = [[kept], [range(spec.hidden_size)]]
        return reader.widen(reader.take(name, (spec.vocab_size, spec.hidden_size), cut))

    table_name = HEAD if spec.tied_head and source.left() & {EMBEDDING, HEAD} == {HEAD} else EMBEDDING
    # Like transformers, believe a stored head that differs from the embedding over the config's word that it is tied.
    own_head = not spec.tied_head or (HEAD in source.left() and table_name != HEAD)
    first, last = shard.layers.start == 0, shard.layers.stop == spec.layers
    table = rows(table_name) if first or (last and not own_head) else None
    embedding = ops.pack(table) if first and table is not None else None
    if not last:
        # A back end is recorded with a head. This one is never asked for logits.
        return embedding, ops.pack(torch.zeros(16, spec.hidden_size, dtype=ops.setup.dtype, device=ops.setup.device))
    whole = rows(HEAD, shard.vocab) if own_head or table is None else table[shard.vocab.start : shard.vocab.stop]
    head = reader.round(Part(whole), spec.head)
    if embedding is not None and table is not None and head.scales is None and torch.equal(head.weight, table):
        return embedding, embedding
    return embedding, ops.pack(head.weight, scales=head.scales)


def _load_layer[Matrix](
    source: Source, reader: MatrixReader, ops: Backend[Matrix], spec: ModelSpec, shard: Shard, index: int
) -> Layer[Matrix]:
    prefix = f"model.layers.{index}"

    def norm(name: str, size: int = spec.hidden_size) -> Tensor:
        return source.take(f"{prefix}.{name}.weight", (size,)).float() + spec.norm_offset

    def matrix(linear: Linear) -> Matrix:
        weight, scales = reader.read(linear)
        return ops.pack(weight, reader.bias(linear), linear.gated, scales)

    mlp_norm, branch_norms = norm("post_attention_layernorm"), BranchNorms()
    if spec.branch_norms:
        mlp_norm, branch_norms = (
            norm("pre_feedforward_layernorm"),
            BranchNorms(mlp_norm, norm("post_feedforward_layernorm")),
        )
    cache_scales = _cache_scales(source, reader, f"{prefix}.self_attn") if spec.fp8_cache else (1.0, 1.0)
    return Layer(
        attention_norm=norm("input_layernorm"),
        qk_norm=QkNorm(*(norm(f"self_attn.{x}_norm", spec.head_dim) for x in "qk")) if spec.qk_norm else None,
        mlp_norm=mlp_norm,
        branch_norms=branch_norms,
        cached=CachedLayer(*ops.setup.layout.places[index - shard.layers.start], *cache_scales),
        **{name: matrix(shard.cut(spec, name, linear)) for name, linear in spec.linears(index).items()},
    )


def _cache_scales(source: Source, reader: MatrixReader, attention: str) -> tuple[float, float]:
    for names in CACHE_SCALES:
        if f"{attention}.{names[0]}" in source.left():
            scales = [reader.scalar(f"{attention}.{name}") for name in names]
            return scales[0], scales[-1]
    return 1.0, 1.0
