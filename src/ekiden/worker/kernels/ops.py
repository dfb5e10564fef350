"""The operations that a back end supplies. The decoder and the sampler are written once, against these.

Rounding. Activations, weights and the KV cache are stored in the model's dtype. An op computes in float32 and rounds
once, as it stores a result; the exceptions are named in its docstring.

Exactness. In a fast back end, the bits of a row's result depend on that row's token, position and history alone: not
on the other rows of the step, their number, the page size or the number of threads.

Stale memory. Rows past the step's last, and page entries past a sequence's last position, may hold anything, NaN
included, and must reach no result. A NaN within a sequence's own history must reach its last row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.spec import ModelSpec

Ints = NDArray[np.int32]
Matrix = TypeVar("Matrix")

# How to sample one row of logits. `key` seeds the noise and stands for (seed, position).
DRAW = np.dtype([("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")])

# What `sample` returns for a row that holds a NaN or +inf, or nothing above -inf.
NOT_FINITE = -1


class Setup(NamedTuple):
    spec: ModelSpec
    dtype: torch.dtype
    device: torch.device
    threads: int
    tokens_per_block: int
    max_rows: int  # tokens in a step
    max_sequences: int  # sequences in a step, and the number of slots
    max_positions: int  # tokens in a sequence


class Cache(NamedTuple):
    """The state that lasts from step to step. A running sequence owns one slot."""

    arena: Tensor  # [pages, layers, 2, kv_heads, tokens_per_block * head_dim]; the back end orders the last axis
    page_table: Tensor  # int32 [slots, blocks]
    last_tokens: Tensor  # int32 [slots]: the token sampled last


class Batch(NamedTuple):
    """One step, on the host. Each sequence has consecutive rows, at consecutive positions."""

    tokens: Ints  # [rows]; a negative one stands for its slot's entry in `last_tokens`
    positions: Ints  # [rows]
    slots: Ints  # [rows]
    starts: Ints  # [sequences + 1]: each sequence's first row, then the number of rows


class QkNorm(NamedTuple):
    query: Tensor  # [head_dim]
    key: Tensor


class Scores(NamedTuple):
    """Column 0 describes a given token. The others are the likeliest tokens in order, the lower id first in a tie."""

    logprobs: Tensor  # float32 [rows, 1 + top]
    ids: Tensor  # int32 [rows, 1 + top]; column 0 is the token's rank: 1 + the number of greater logits


class Backend(ABC, Generic[Matrix]):
    """The five decoder ops are called only by the function given to `record`. They take whole buffers of `max_rows`
    rows, touch the rows of the step being replayed, and write to `out`."""

    # Whether `replay` returns before its work is done.
    asynchronous = False
    # The most rows that `logits` takes at once.
    max_logit_rows = 64
    # The matrix that `logits` will be given. It is set before `record`, for a back end that compiles for its shape.
    head_matrix: Matrix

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
    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        """Lay out an [outputs, inputs] matrix for `matmul`. A gated one is the gate's rows, then as many of up's."""

    @abstractmethod
    def embed(self, table: Matrix, out: Tensor) -> None:
        """Copy each token's row of the table."""

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, out: Tensor) -> None:
        """`residual += delta`, rounded; then `out = rms_norm(residual) * weight`."""

    @abstractmethod
    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """`x @ weight.T + bias`; for a gated matrix, `silu(gate) * up` of that."""

    @abstractmethod
    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: int) -> None:
        """Norm each query and key head, then rotate it. Queries stay in `qkv`; keys and values go to their pages.

        `rotations` is float32 [positions, head_dim]: cosines, then sines. Element i pairs with i + head_dim / 2.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, layer: int, out: Tensor) -> None:
        """Causal attention of the queries over their sequence's pages. Softmax weights may be rounded to the dtype."""

    @abstractmethod
    def record(self, forward: Callable[[], None], cache: Cache) -> None:
        """Learn the step, and compile all that serving will need. This may write to any page."""

    def note_pages(self, slots: Ints, blocks: Ints, pages: Ints) -> None:
        """Learn of writes to the page table, which show the host which sequences share a prefix."""

    @abstractmethod
    def replay(self, batch: Batch) -> None:
        """Run the recorded step."""

    @abstractmethod
    def logits(self, hidden: Tensor, rows: Ints, head: Matrix) -> Tensor:
        """`hidden[rows] @ head.T`, unrounded: float32 [len(rows), vocab_size], good until the next call."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: NDArray[np.void], slots: Ints) -> Tensor:
        """Choose a token a row, into a new int32 tensor and (as 0 if it is `NOT_FINITE`) into `last_tokens[slots]`.

        At temperature 0 it is the greatest logit. Otherwise, with z = (logit - max) / temperature, it is the kept
        token with the greatest z + noise; the lower id wins a tie. A token is kept if fewer than `top_k` logits are
        greater; and those hold less than `top_p` of the probability that top-k keeps; and exp(z) >= `min_p`.
        `reference.sampling.gumbel_noise` defines the noise.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        """Log-softmax of `logits[rows]`, at `tokens[rows]` and at the `top` likeliest tokens, in new tensors.

        `top` is at most `vocab_size`. A row whose token is `NOT_FINITE` may give anything.
        """

    def close(self) -> None:
        """End the back end's threads, if it has any."""
