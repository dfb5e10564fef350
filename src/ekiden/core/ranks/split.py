"""Which part of a model each rank has.

Rank 0 runs the worker's loop and samples, so it belongs to the last pipeline stage. Shares need not be equal.
"""

from typing import NamedTuple

from msgspec import Struct, structs

from ekiden.core.config import Options
from ekiden.core.errors import StartupError
from ekiden.core.layout import PageLayout, arrange_pages
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.model import Linear
from ekiden.core.spec.quantization import BLOCK

# What the kernels need of a matrix's sides, and of where a share of the logits begins.
_LEAST_UNIT, _VOCAB_UNIT = 8, 16


class Split(Struct, frozen=True):
    width: int = 1  # the ranks of a stage
    stages: int = 1
    expert_groups: int = 1  # the ranks of a group have the same experts, and divide each of them
    by_sequence: bool = False  # whether attention is divided by sequence rather than by head

    @classmethod
    def of(cls, options: Options) -> "Split":
        width = options.tensor_parallel_size
        by_sequence = options.enable_attention_dp and width > 1
        return cls(width, options.pipeline_parallel_size, options.expert_groups, by_sequence)

    @property
    def ranks(self) -> int:
        return self.width * self.stages

    @property
    def pools(self) -> int:
        return self.width if self.by_sequence else 1

    def ranks_of(self, pool: int) -> range:
        """Those that have a part of each of the pool's pages."""
        return range(pool, self.ranks, self.pools)


class Shard(NamedTuple):
    layers: range
    heads: range
    kv_heads: range
    mlp: range
    experts: range
    expert_mlp: range
    vocab: range
    first_in_stage: bool

    def narrow(self, spec: ModelSpec) -> ModelSpec:
        """The shapes that this rank's kernels see."""
        layers = slice(self.layers.start, self.layers.stop)
        return structs.replace(
            spec,
            layers=len(self.layers),
            ropes=spec.ropes[layers],
            windows=spec.windows[layers],
            heads=len(self.heads),
            kv_heads=len(self.kv_heads),
            mlp_size=len(self.mlp),
            experts=spec.experts and structs.replace(spec.experts, size=len(self.expert_mlp)),
        )

    def layout(self, spec: ModelSpec) -> PageLayout:
        return arrange_pages(spec.windows).of_layers(self.layers)

    def cut(self, spec: ModelSpec, name: str, linear: Linear) -> Linear:
        """One of `spec.linears`, with the part of it that this rank has."""
        queries, keys = (_scaled(heads, spec.head_dim) for heads in (self.heads, self.kv_heads))
        mlp = self.expert_mlp if linear.experts else self.mlp
        rows = {"qkv": (queries, keys, keys), "gate_up": (mlp, mlp)}.get(name)
        columns = {"out": queries, "down": mlp}.get(name)
        # Partial products are summed, so only one of them may add the bias.
        partial = columns is not None and len(columns) < linear.inputs
        held = self.experts if linear.experts else None
        return linear._replace(rows=rows, columns=columns, held=held, drops_bias=partial and not self.first_in_stage)


def shard_of(spec: ModelSpec, split: Split, rank: int) -> Shard:
    from_last, index = divmod(rank, split.width)
    heads, kv_heads = _heads(spec, 1, 0) if split.by_sequence else _heads(spec, split.width, index)
    in_blocks = spec.quantization is not None and spec.quantization.granularity == "block"
    unit = BLOCK if in_blocks else _LEAST_UNIT
    if heads.start * spec.head_dim % unit:
        raise StartupError(f"tensor_parallel_size {split.width} would cut the attention's FP8 blocks")
    experts = expert_mlp = range(0)
    if spec.experts:
        group, in_group = divmod(index, sharers := split.width // split.expert_groups)
        experts = _share("experts", spec.experts.count, split.expert_groups, group)
        expert_mlp = _share("an expert's size", spec.experts.size, sharers, in_group, unit)
    return Shard(
        layers=_share("layers", spec.layers, split.stages, split.stages - 1 - from_last),
        heads=heads,
        kv_heads=kv_heads,
        mlp=_share("intermediate_size", spec.mlp_size, split.width, index, unit),
        experts=experts,
        expert_mlp=expert_mlp,
        vocab=_share("vocab_size", spec.vocab_size, split.width, index, _VOCAB_UNIT),
        first_in_stage=index == 0,
    )


def _heads(spec: ModelSpec, width: int, index: int) -> tuple[range, range]:
    """With more ranks than KV heads, several keep a copy of one and divide its queries."""
    group = spec.heads // spec.kv_heads
    if width <= spec.kv_heads:
        kv_heads = _share("KV heads", spec.kv_heads, width, index)
        return _scaled(kv_heads, group), kv_heads
    sharers = [_share("ranks", width, spec.kv_heads, head) for head in range(spec.kv_heads)]
    head = next(head for head, ranks in enumerate(sharers) if index in ranks)
    queries = _share("a KV head's queries", group, len(sharers[head]), index - sharers[head].start)
    return range(head * group + queries.start, head * group + queries.stop), range(head, head + 1)


def _share(name: str, total: int, parts: int, index: int, unit: int = 1) -> range:
    units = -(-total // unit)
    if units < parts:
        raise StartupError(f"{name} ({total}) cannot be divided among {parts} ranks")
    return range(index * units // parts * unit, min((index + 1) * units // parts * unit, total))


def _scaled(items: range, size: int) -> range:
    return range(items.start * size, items.stop * size)
