"""The shape of a decoder, and the matrices that follow from it."""

from typing import Literal, NamedTuple

from msgspec import Struct, structs

from ekiden.core.layout import Window
from ekiden.core.spec.quantization import Quantization
from ekiden.core.spec.rope import Rope


class Experts(Struct, frozen=True):
    count: int
    active: int  # for each token
    size: int  # of an expert's hidden layer
    normalize: bool  # whether the active experts' weights are scaled to sum to 1
    layers: tuple[int, ...]  # that have experts in place of the MLP


class Linear(NamedTuple):
    """One of the decoder's matrices, which joins the rows of some of the checkpoint's modules."""

    parent: str
    parts: dict[str, int]  # the outputs of each module
    inputs: int
    bias: bool = False
    gated: bool = False
    experts: int = 0  # how many there are, if it is an expert's
    only_whole: bool = False  # a router's small errors would change which experts run
    # The part that one rank has, if not all: of each module's outputs, of the inputs and of the experts.
    rows: tuple[range, ...] | None = None
    columns: range | None = None
    held: range | None = None
    drops_bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    @property
    def elements(self) -> int:
        return max(self.experts, 1) * self.outputs * self.inputs

    def modules(self, expert: int = 0) -> dict[str, int]:
        prefix = f"{self.parent}.{expert}" if self.experts else self.parent
        return {f"{prefix}.{part}".lstrip("."): rows for part, rows in self.parts.items()}


class ModelSpec(Struct, frozen=True, kw_only=True):
    architecture: str
    dtype: str
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # by layer
    windows: tuple[Window, ...]  # by layer
    attention_scale: float  # of the scores
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    branch_norms: bool = False  # on what attention and the MLP add to the residual stream
    norm_offset: float = 0.0  # to add to the stored weights of norms
    experts: Experts | None = None
    quantization: Quantization | None = None
    fp8_cache: bool = False

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def head(self) -> Linear:
        whole = not self.quantization or self.quantization.dtype == "fp8"
        return Linear("", {"lm_head": self.vocab_size}, self.hidden_size, only_whole=whole)

    def linears(self, layer: int) -> dict[str, Linear]:
        """A layer's matrices, by their names in the decoder."""
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        linears = {
            "qkv": Linear(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, self.qkv_bias),
            "out": Linear(attention, {"o_proj": hidden}, queries, self.out_bias),
        }
        size, count = self.mlp_size, 0
        if self.experts and layer in self.experts.layers:
            linears["router"] = Linear(mlp, {"gate": self.experts.count}, hidden, only_whole=True)
            mlp, size, count = f"{mlp}.experts", self.experts.size, self.experts.count
        return linears | {
            "gate_up": Linear(mlp, {"gate_proj": size, "up_proj": size}, hidden, self.mlp_bias, True, count),
            "down": Linear(mlp, {"down_proj": hidden}, size, self.mlp_bias, experts=count),
        }

    @property
    def layer_linears(self) -> list[Linear]:
        return [linear for layer in range(self.layers) for linear in self.linears(layer).values()]

    def is_quantized(self, linear: Linear) -> bool:
        return bool(
            self.quantization and not linear.only_whole and self.quantization.whole.isdisjoint(linear.modules())
        )

    def held_on(self, device: str) -> "ModelSpec":
        """For counting bytes and operations: a CPU has no FP8 arithmetic, so it holds such weights widened."""
        widened = device == "cpu" and self.quantization and self.quantization.dtype == "fp8"
        return structs.replace(self, quantization=None) if widened else self

    def total_bytes(self, whole_bytes: int) -> int:
        """Of all matrices and their scales, if an element that is not quantized takes `whole_bytes`."""

        def size(linear: Linear) -> int:
            if not (self.quantization and self.is_quantized(linear)):
                return linear.elements * whole_bytes
            rows = linear.elements // linear.inputs
            return linear.elements + 4 * rows * self.quantization.scales_in(linear.inputs)

        # The embedding table is never quantized, so it cannot serve as a head that is.
        own_head = [self.head] if not self.tied_head or self.is_quantized(self.head) else []
        return sum(map(size, self.layer_linears + own_head)) + self.head.elements * whole_bytes
