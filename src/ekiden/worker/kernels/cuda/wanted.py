"""Past its last attention, a large step goes on with only the rows that get logits, moved to the top of its buffers."""

import numpy as np
import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.launch import await_inputs
from ekiden.worker.kernels.ops import Ints

# In a smaller step, a product of a few rows takes about as long as one of all.
LEAST_ROWS = 2048


class Wanted:
    def __init__(self, rows: Ints) -> None:
        """Rows that are at the top already stay, and the others fill the gaps, so no move overwrites a wanted row."""
        self.rows, staying = rows, rows.searchsorted(len(rows))
        gaps = np.delete(np.arange(len(rows), dtype=np.int32), rows[:staying])
        self.moves = np.column_stack([rows[staying:], gaps])
        self._places = np.concatenate([rows[:staying], gaps])

    def places_of(self, rows: Ints) -> Ints:
        return self._places[self.rows.searchsorted(rows)]


@triton.jit
def move_rows(
    span: tl.tensor, work: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr
) -> None:
    moves, count, column = work + tl.load(span), tl.load(span + 1), tl.arange(0, PADDED)
    await_inputs(EARLY, tl.program_id(0) < count)
    for move in range(tl.program_id(0), count, tl.num_programs(0)):
        source, target = tl.load(moves + 2 * move).to(tl.int64), tl.load(moves + 2 * move + 1).to(tl.int64)
        tl.store(x + target * WIDTH + column, tl.load(x + source * WIDTH + column, column < WIDTH), column < WIDTH)
