"""The operations that a back end supplies. The decoder and the sampler are written once, against these.

Rounding. Activations are stored in the model's dtype, as are weights and the KV cache unless they are quantized. Norm
weights are float32. An op computes in float32 and rounds once, as it stores a result; the exceptions are named in its
docstring.

Exactness. In a fast back end, the bits of a row's result depend on that row's token, position and history alone: not
on the other rows of the step, their number, the page size or the number of threads.

Stale memory. Rows past the step's last, page entries past a sequence's last position, and the pages of blocks wholly
before the window of its first row may hold anything, NaN included, and must reach no result. A NaN among the keys and
values that a sequence's last row sees must reach that row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.layout import PageLayout, Window, arrange_pages
from ekiden.core.spec import ModelSpec
from ekiden.worker.kernels.transfer import download

Ints = NDArray[np.int32]

# How to sample one row of logits. `key` seeds the noise and stands for (seed, position).
DRAW = np.dtype([("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")])

# What `sample` returns for a row that holds a NaN or +inf, or nothing above -inf.
NOT_FINITE = -1

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
# The inputs that share a scale in a block-scaled matrix.
SCALE_BLOCK = 128
# Keeps the scale of all-zero inputs above zero.
LEAST_PEAK = 1e-10


class Setup(NamedTuple):
    spec: ModelSpec
    dtype: torch.dtype
    device: torch.device
    threads: int
    tokens_per_block: int
    max_rows: int  # tokens in a step
    max_sequences: int  # sequences in a step, and the number of slots
    max_positions: int  # tokens in a sequence
    fp8_cache: bool = False
    experts_here: range | None = None  # under expert parallelism
    given_layout: PageLayout | None = None  # for a model whose pages belong to a larger whole

    @property
    def layout(self) -> PageLayout:
        return self.given_layout or arrange_pages(self.spec.windows)

    @property
    def held_experts(self) -> range:
        return self.experts_here or range(self.spec.experts.count if self.spec.experts else 0)

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def page_shape(self) -> tuple[int, int, int, int]:
        """Layers, keys and values, heads, and a last axis that the back end orders."""
        return self.layout.layers_per_page, 2, self.spec.kv_heads, self.tokens_per_block * self.spec.head_dim

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.cache_dtype.itemsize

    def view_pages(self, pool: Tensor) -> Tensor:
        """The arena that lies at the start of each row of bytes."""
        return pool[:, : self.page_bytes].view(self.cache_dtype).view(-1, *self.page_shape)


class Cache(NamedTuple):
    """The state that lasts from step to step. A running sequence owns one slot."""

    arena: Tensor  # [pages, *page_shape]; each page is contiguous, but there may be a gap before the next
    page_table: Tensor  # int32 [groups, slots, blocks]
    last_tokens: Tensor  # int32: cells that hold sampled tokens; a slot's latest is in the cell of its number


class Batch(NamedTuple):
    """One step, on the host. Each sequence has consecutive rows, at consecutive positions."""

    tokens: Ints  # [rows]; a negative token t stands for `last_tokens[~t]`
    positions: Ints  # [rows]
    slots: Ints  # [rows]
    starts: Ints  # [sequences + 1]: each sequence's first row, then the number of rows
    wanted: Ints | None = None  # in order, the only rows that `logits` will be asked for; None for any


class CachedLayer(NamedTuple):
    """Where a layer's keys and values are, and how they are stored."""

    group: int
    in_page: int  # its number among the layers of a page
    window: Window
    # An FP8 cache holds the keys and values, rounded to the model's dtype, over these scales, saturating.
    key_scale: float = 1.0
    value_scale: float = 1.0
    first_key: int = 0  # 1 hides position 0 from every later query; what position 0 itself gets is then undefined


class Scales(NamedTuple):
    """What goes with FP8 or int8 weights.

    With FP8 weights the inputs are rounded to FP8 too, as `reference.fp8.round_inputs` defines; with int8 weights, to
    8 bits by scales that come from each row alone. A back end without such arithmetic may leave the inputs whole.
    """

    weight: Tensor  # float32 [..., outputs, blocks]: one factor for a whole row, or one for each `SCALE_BLOCK` of it
    input: float | None = None  # a fixed scale for the inputs

    def widen(self, weight: Tensor) -> Tensor:
        """The float32 matrix that the weights stand for."""
        whole_rows = self.weight.shape[-1] == 1
        factors = self.weight if whole_rows else self.weight.repeat_interleave(SCALE_BLOCK, -1)[..., : weight.shape[-1]]
        return weight.float() * factors


class QkNorm(NamedTuple):
    query: Tensor  # [head_dim]
    key: Tensor


class Scores(NamedTuple):
    """Column 0 describes a given token. The others are the likeliest tokens in order, the lower id first in a tie."""

    logprobs: Tensor  # float32 [rows, 1 + top]
    ids: Tensor  # int32 [rows, 1 + top]; column 0 is the token's rank: 1 + the number of greater logits


class Backend[Matrix](ABC):
    """The decoder's ops, from `embed` to `experts`, are called only by the function given to `record`. They take whole
    buffers of `max_rows` rows, touch the rows of the step being replayed, and write to `out`.

    The `x` of a `matmul` and the `delta` of an `add_norm` are undefined afterwards: a back end need not store them.
    """

    # Whether `replay` returns before its work is done.
    asynchronous = False
    # The most rows that `logits` takes at once.
    max_logit_rows = 64

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._buffers: list[Tensor] = []

    def buffer(self, width: int) -> Tensor:
        """Room for one activation of a full step."""
        self._buffers.append(torch.empty(self.setup.max_rows, width, dtype=self.setup.dtype, device=self.setup.device))
        return self._buffers[-1]

    def progress(self) -> int:
        """A number that changes while a long step gets on, for the watchdog's thread. Here: torch's count of writes."""
        return sum(buffer._version for buffer in self._buffers)

    @abstractmethod
    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Matrix:
        """Lay out an [outputs, inputs] matrix for `matmul`, or an [experts, outputs, inputs] one for `experts`.

        A gated one is the gate's rows, then as many of up's.
        """

    @abstractmethod
    def embed(self, table: Matrix, out: Tensor) -> None:
        """Each token's row of the table, which is never quantized, times `embedding_scale` rounded to the dtype."""

    @abstractmethod
    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        out: Tensor,
        delta_weight: Tensor | None = None,
    ) -> None:
        """`residual += delta`, rounded; then `out = rms_norm(residual) * weight`, or just `residual` with no weight.

        Given `delta_weight`, what is added is `rms_norm(delta) * delta_weight`. `out` may be some of a buffer's
        columns, from a multiple of 8.
        """

    @abstractmethod
    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`x @ weight.T + bias`; for a gated matrix, `activation(gate) * up` of that."""

    @abstractmethod
    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        """Norm each query and key head, then rotate it. Queries stay in `qkv`; keys and values go to their pages.

        `rotations` is float32 [positions, head_dim]: cosines, then sines. Element i pairs with i + head_dim / 2.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        """Causal attention of the queries over their windows, with scores times `attention_scale`.

        Softmax weights may be rounded to the dtype; with an FP8 cache, they and the queries to any 16-bit type.
        """

    @abstractmethod
    def experts(self, x: Tensor, router: Matrix, gate_up: Matrix, down: Matrix, out: Tensor) -> None:
        """The weighted sum of each row's active experts, added from the likeliest on.

        The weights are the softmax of the unrounded `x @ router.T`; the lower expert wins a tie. Each expert is two
        `matmul`s, whose results are rounded, the second before or after its weighting. A NaN in `x` gives NaN.

        The two matrices hold the experts of `setup.held_experts` alone. The others are routed to, but add nothing.
        """

    def keep_wanted(self, attended: Tensor, residual: Tensor) -> None:  # noqa: B027
        """Follows the last `attention`. No page is written later, so from here on only the batch's wanted rows matter.

        A back end may drop the others and move these, as long as `logits` finds them.
        """

    @abstractmethod
    def cut(self) -> None:
        """End a part of the step, so that ranks can exchange buffers there. Nothing is fused across it."""

    @abstractmethod
    def record(self, forward: Callable[[], None], cache: Cache, head: Matrix) -> None:
        """Learn the step, and compile all that serving will need. This may write to any page."""

    def note_pages(self, groups: Ints, slots: Ints, blocks: Ints, pages: Ints) -> None:  # noqa: B027
        """Learn of writes to the page table, which show the host which sequences share a prefix."""

    @abstractmethod
    def replay_parts(self, batch: Batch) -> Iterator[None]:
        """Run the recorded step a part at a time, yielding after each. Another back end may run in between."""

    def replay(self, batch: Batch) -> None:
        for _ in self.replay_parts(batch):
            pass

    @abstractmethod
    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        """`hidden[rows] @ head.T`, unrounded: float32 [len(rows), vocab_size], good until the next call.

        A head with fewer outputs, which is one rank's share, fills the first columns.
        """

    @abstractmethod
    def mask(self, logits: Tensor, rows: Ints, allowed: Ints) -> None:
        """Set `logits[rows[i], token]` to -inf unless bit `token % 32` of `allowed[i, token // 32]` is set."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: NDArray[np.void], cells: Ints) -> Tensor:
        """Choose a token a row, into an int32 tensor that is good until the next call, and into `last_tokens[cells]`
        (there as 0 if it is `NOT_FINITE`).

        At temperature 0 it is the greatest logit. Otherwise, with z = (logit - max) / temperature, it is the kept
        token with the greatest z + noise; the lower id wins a tie. A token is kept if fewer than `top_k` logits are
        greater; and those hold less than `top_p` of the probability that top-k keeps; and exp(z) >= `min_p`.
        `reference.sampling.gumbel_noise` defines the noise.
        """

    def tokens_on_host(self, tokens: Tensor) -> Tensor:
        """A host copy of what `sample` has just returned, filled once the device has done the work queued so far.

        It is good until `max_rows` tokens, its own included, have been asked for.
        """
        return download(tokens)

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        """Log-softmax of `logits[rows]`, at `tokens[rows]` and at the `top` likeliest tokens, in new tensors.

        `top` is at most `vocab_size`. A row whose token is `NOT_FINITE` may give anything.
        """

    def beside(self, setup: Setup) -> "Backend[Matrix]":
        """A back end for a second model that takes turns with this one. Closing this one closes both."""
        return type(self)(setup)

    def close(self) -> None:  # noqa: B027
        """End the back end's threads, if it has any."""
