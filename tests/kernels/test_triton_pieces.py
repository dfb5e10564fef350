"""However attention is cut up, each row reads each tile of its own window once, in parts that merge in order."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.kernels.dense_ops import DEVICE  # decides on the interpreter before any kernel is defined

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from ekiden.worker.kernels.cuda.attention_steps import deal, open_span  # noqa: E402
from ekiden.worker.kernels.cuda.pieces import Cutter, Width, needed_for  # noqa: E402
from ekiden.worker.kernels.cuda.seating import Seating, seat  # noqa: E402
from ekiden.worker.kernels.ops import Batch, Setup  # noqa: E402
from ekiden.worker.runner.batch import make_batch  # noqa: E402

POSITIONS = 20_000


def random_step(rng, sequences, block):
    """Sequences that follow one of two trunks for a while, and a page table that says so."""
    ends = rng.integers(1, POSITIONS >> int(rng.integers(6)), sequences, endpoint=True)
    counts = np.minimum(ends, np.where(rng.random(sequences) < 0.8, 1, rng.integers(1, 100, sequences)))
    pages = np.arange((sequences + 2) * -(-POSITIONS // block)).reshape(sequences + 2, -1)
    for slot, first in enumerate(ends - counts):
        shared = int(first // block * rng.choice([0, 0.3, 1, 1]))
        pages[slot, :shared] = pages[sequences + slot % 2, :shared]
    positions = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
    return Batch(positions, positions, np.arange(sequences).repeat(counts), np.append(0, counts.cumsum())), pages


def reads_by_row(work, batch, pages, block, window):
    reads, members = defaultdict(list), work.members.reshape(-1, 2).tolist()
    for row, tokens, position, slot, first, end, at, oldest in np.concatenate([work.wide, work.narrow]).tolist():
        listed = members[at // 2 :][:tokens] if at >= 0 else [(row + index, -1) for index in range(tokens)]
        for index, (row, part) in enumerate(listed):
            sees, should_see = (min(last + 1, end * 64) for last in (position + index, batch.positions[row]))
            blocks = slice(first * 64 // block, -(-sees // block))
            assert sees == should_see
            if window:
                assert max(oldest + index, first * 64) == max(batch.positions[row] + 1 - window, first * 64)
            assert (pages[slot, blocks] == pages[batch.slots[row], blocks]).all()
            reads[row].append((part, first, end))
    return reads


@pytest.mark.parametrize(
    ("block", "window", "narrow"), [(16, None, 4), (128, None, 4), (16, 700, 4), (64, 4096, 4), (32, 1024, 1)]
)
def test_random_steps(block, window, narrow):
    rng, shared = np.random.default_rng(block), 0
    for sequences in [1, 2, 3, 9, 40, 150] * 3:
        setup = Setup(None, None, None, 1, block, 8192, sequences, POSITIONS)
        cutter = Cutter(setup, window, Width(narrow, 32, 4))
        batch, pages = random_step(rng, sequences, block)
        cutter.note_pages(*np.indices(pages[:sequences].shape).reshape(2, -1), pages[:sequences].ravel())
        work = cutter.cut(batch, Width(32, 16, 8, rng.choice([0, 0.4])))
        shared += cutter.shared_parts
        assert sum(array.size for array in work[:4]) <= cutter.most_words(len(batch.tokens))
        assert work.seating.alone < min(work.seating.seats, 16) and work.seating.alone <= len(work.wide)
        assert work.wide[:, 1].max(initial=0) <= 32 and work.narrow[:, 1].max(initial=0) <= narrow
        reads = reads_by_row(work, batch, pages, block, window)
        joins = {row: range(*parts) for row, *parts in work.joins}
        used = [part for parts in joins.values() for part in parts]
        assert len(set(used)) == len(used) and max(used, default=0) < cutter.max_parts
        for row, position in enumerate(batch.positions):
            parts, firsts, ends = zip(*sorted(reads[row]), strict=True)
            assert list(parts) == list(joins.get(row, [-1]))
            oldest = max(position + 1 - window, 0) if window else 0
            assert oldest - 64 - 32 < firsts[0] * 64 <= oldest
            assert firsts[1:] == ends[:-1] and ends[-1] * 64 > position
            later = np.array(firsts[1:], int)
            assert later.tolist() == [
                bound for bound in cutter.bounds if later.min(initial=ends[-1]) <= bound < ends[-1]
            ]
    assert shared > 0


def test_a_wanted_row_keeps_a_piece_that_an_unwanted_row_leads():
    """With 16 query heads to a KV head, each row of a short chunk is a piece, which another request may share."""
    cutter = Cutter(Setup(None, None, None, 1, 32, 8192, 3, POSITIONS), None, Width(1, 66, 4))
    pages = 1000 + np.arange(3 * 64).reshape(3, -1)
    pages[:2, :32] = np.arange(32)
    cutter.note_pages(*np.indices(pages.shape).reshape(2, -1), pages.ravel())
    batch = make_batch([0, 1, 2], [1986, 1500, 2000], [3, 1, 2000], [0] * 2004)
    work, wanted = cutter.cut(batch, Width(8, 33, 8)), batch.starts[1:] - 1
    kept = work._replace(wide=needed_for(wanted, work.wide))
    before, after = (reads_by_row(each, batch, pages, 32, None) for each in (work, kept))
    assert cutter.shared_parts > 0 and len(kept.wide) < len(work.wide) / 10
    assert [after[row] for row in wanted] == [before[row] for row in wanted]


@pytest.mark.parametrize(
    ("beside", "lengths", "seating"),
    [(0, [64] * 6 + [16] * 24, Seating(6)), (0.3, [96] * 6 + [16] * 12, Seating(6, 9))],
)
def test_a_long_shared_prefix_has_few_parts_and_evens_out_the_programs(beside, lengths, seating):
    sequences, blocks = 192, 134
    cutter = Cutter(Setup(None, None, None, 1, 64, 8192, sequences, POSITIONS), None, Width(4, 32, 4))
    pages = 1000 + np.arange(sequences * blocks).reshape(sequences, blocks)
    pages[:, :130] = np.arange(sequences)[:, None] % 3 * 130 + np.arange(130)
    cutter.note_pages(*np.indices(pages.shape).reshape(2, -1), pages.ravel())
    positions = np.full(sequences, 64 * blocks - 5)
    batch = Batch(positions, positions, np.arange(sequences), np.arange(sequences + 1))
    work = cutter.cut(batch, Width(32, 12, 8, beside))
    assert (work.wide[:, 5] - work.wide[:, 4]).tolist() == lengths
    assert work.seating == seating
    assert set(work.joins[:, 2] - work.joins[:, 1]) == {len(lengths) // 6 + 1}


def test_a_longer_history_keeps_no_others_from_sharing():
    """The shorter ones then agree in having no pages at all for its later segments."""
    positions = np.array([3000] * 200 + [4000] * 5)
    cutter = Cutter(Setup(None, None, None, 1, 64, 8192, len(positions), POSITIONS), None, Width(4, 33, 4))
    slots, blocks = np.nonzero(np.arange(64) <= positions[:, None] // 64)
    cutter.note_pages(slots, blocks, np.where(blocks < 16, blocks, 64 * (slots + 1) + blocks))
    rows = np.arange(len(positions) + 1)
    work = cutter.cut(Batch(positions, positions, rows[:-1], rows), Width(32, 16, 8, 0.3))
    assert work.narrow[:, 4].min() == 16 and work.wide[:, 5].max() == 16


def test_wide_pieces_leave_processors_to_narrow_ones_unless_they_would_then_end_last():
    prompts = np.arange(34, 2, -1).repeat(8)
    assert seat(prompts, 16, 0) == Seating()
    assert [seat(prompts, 16, narrow_cost).seats for narrow_cost in (2500, 10**6)] == [11, 8]
    assert seat(np.full(16, 300), 16, 2500) == Seating()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pieces", "alone", "seats"),
    [(0, 0, 4), (2, 0, 4), (12, 0, 4), (4, 2, 4), (13, 1, 4), (9, 3, 4), (9, 0, 2), (9, 2, 3)],
)
def test_each_piece_is_dealt_once_for_each_head(pieces, alone, seats):
    @triton.jit
    def sign(span, work):
        hand, rounds, _members = open_span(span, work, 2)
        for round_ in range(rounds):
            piece, head = deal(hand, round_, 2)
            tl.atomic_add(piece + head, 1)
            tl.store(piece + 2 + head, tl.program_id(0))

    work = torch.zeros(20, 8, dtype=torch.int32, device=DEVICE)
    span = torch.tensor([0, pieces, 0, alone, seats], dtype=torch.int32, device=DEVICE)
    sign[(7,)](span, work, enable_fp_fusion=False)
    assert work[:, :2].tolist() == [[1, 1]] * pieces + [[0, 0]] * (20 - pieces)
    assert (work[alone:pieces, 2:4] >= 2 * alone).all() and (work[:, 2:4] < 2 * seats).all()
