"""From Hugging Face's tensor names to the decoder's weights."""

from collections.abc import Callable

import torch

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.ops import Backend, CachedLayer, Matrix, QkNorm
from ekiden.worker.model.checkpoint import Source
from ekiden.worker.model.decoder import Layer, Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_weights(source: Source, ops: Backend[Matrix], progress: Callable[[int, int], None]) -> Weights[Matrix]:
    spec = ops.setup.spec
    shape = (spec.vocab_size, spec.hidden_size)
    table = source.take(HEAD if spec.tied_head and source.left() & {EMBEDDING, HEAD} == {HEAD} else EMBEDDING, shape)
    head = source.take(HEAD, shape) if not spec.tied_head or HEAD in source.left() else None
    embedding = ops.pack(table)
    # Like transformers, believe a stored head that differs from the embedding over the config's word that it is tied.
    packed_head = embedding if head is None or torch.equal(head, table) else ops.pack(head)
    del table, head
    layers = []
    for index in range(spec.layers):
        layers.append(_load_layer(source, ops, index))
        progress(index + 1, spec.layers)
    final_norm = source.take("model.norm.weight", (spec.hidden_size,)).float()
    # Old exports store RoPE's frequencies, which follow from the config.
    if unused := sorted(name for name in source.left() if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(f"{spec.architecture} with this config.json has no use for tensor {unused[0]!r}{more}")
    return Weights(embedding, layers, final_norm, packed_head)


def _load_layer(source: Source, ops: Backend[Matrix], index: int) -> Layer[Matrix]:
    spec, prefix = ops.setup.spec, f"model.layers.{index}"
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def norm(name: str, size: int) -> torch.Tensor:
        return source.take(f"{prefix}.{name}.weight", (size,)).float()

    def stack(block: str, outputs: dict[str, int], inputs: int, has_bias: bool, gated: bool = False) -> Matrix:
        def joined(kind: str, *width: int) -> torch.Tensor:
            parts = [source.take(f"{prefix}.{block}.{name}.{kind}", (rows, *width)) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return ops.pack(joined("weight", inputs), joined("bias") if has_bias else None, gated)

    return Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=stack("self_attn", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, spec.qkv_bias),
        qk_norm=QkNorm(*(norm(f"self_attn.{x}_norm", spec.head_dim) for x in "qk")) if spec.qk_norm else None,
        out=stack("self_attn", {"o_proj": hidden}, queries, spec.out_bias),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=stack("mlp", {"gate_proj": spec.mlp_size, "up_proj": spec.mlp_size}, hidden, spec.mlp_bias, True),
        down=stack("mlp", {"down_proj": hidden}, spec.mlp_size, spec.mlp_bias),
        cached=CachedLayer(*ops.setup.layout.places[index]),
    )
