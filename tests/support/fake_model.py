"""A runner without tensors, whose every token depends on every cache entry that it reads."""

from ekiden.core.intake import Limits
from ekiden.core.layout import PageLayout
from ekiden.core.messages import Scored
from ekiden.core.plan import StepResult

VOCAB_SIZE = 50
FULL = (None,)
# The windows of the page groups.
LAYOUTS = [FULL, (None, 20, 20), (33, 5), (17,)]


def fake_limits(pages, block_size, windows=FULL):
    layout = PageLayout(1, windows, ())
    longest = layout.longest_sequence(pages, block_size, 4096)
    return Limits(VOCAB_SIZE, pages, longest, longest, layout)


def oldest_seen(position, window):
    return max(position + 1 - window, 0) if window else 0


def serial_entries(tokens, windows=FULL, entries=None):
    """Like real KV, an entry depends on all that its token sees. Hashes of ints are the same in every process."""
    entries = [] if entries is None else entries
    for position in range(len(entries), len(tokens)):
        entries.append(hash((tokens[position], *(tuple(entries[oldest_seen(position, w) :]) for w in windows))))
    return entries


def token_from(entry, sampling):
    """With a `top_k`, only so many tokens occur, and drafts from the history are often right."""
    return hash((entry, sampling.seed)) % (sampling.top_k or VOCAB_SIZE)


def score_from(entry, token):
    return Scored(float(hash((entry, token)) % 1000), 1, [], [])


def serial_run(submit, windows=FULL):
    """The tokens and prompt scores that a request must get."""
    sampling, tokens, entries = submit.sampling, list(submit.tokens), []
    while serial_entries(tokens, windows, entries) and len(tokens) - submit.prompt_len < sampling.max_tokens:
        tokens.append(token_from(entries[-1], sampling))
        if tokens[-1] in sampling.stop_token_ids:
            break
    scored = submit.prompt_len - 1 if sampling.prompt_logprobs is not None else 0
    return tokens[len(submit.tokens) :], [score_from(entries[at], tokens[at + 1]) for at in range(scored)]


class FakeRunner:
    """A page of group g holds each entry plus g."""

    def __init__(self, pages, block_size, windows=FULL):
        self.block_size, self.windows = block_size, windows
        self.pages = [[-1] * block_size for _ in range(pages)]
        self.table, self.last_tokens, self.sampling = {}, {}, {}

    def written_pages(self, plan):
        table = self.table | {(group, slot, block): page for group, slot, block, page in plan.table_writes}
        return {target for *_, target in plan.page_copies} | {
            table[group, slot, block]
            for slot, end, count in zip(plan.slots, plan.ends, plan.counts, strict=True)
            for block in range((end - count) // self.block_size, -(-end // self.block_size))
            for group in range(len(self.windows))
        }

    def run(self, plan):
        self.sampling |= {admission.slot: admission.sampling for admission in plan.admissions}
        self.table |= {(group, slot, block): page for group, slot, block, page in plan.table_writes}
        for _, source, target in plan.page_copies:
            self.pages[target] = list(self.pages[source])
        result, first_row = StepResult([]), 0
        scoring = {scoring.entry: scoring for scoring in plan.prompt_scoring}
        for index, (slot, end, count) in enumerate(zip(plan.slots, plan.ends, plan.counts, strict=True)):
            fed = [self.last_tokens[~token] if token < 0 else token for token in plan.tokens[first_row:][:count]]
            entries = self._forward(slot, end - count, fed)
            self._sample(index, slot, entries, fed, plan.drafts.get(index, 0), result)
            if index in scoring:
                result.prompt_scores[index] = list(
                    map(score_from, entries[scoring[index].skip :], scoring[index].targets)
                )
            first_row += count
        return result

    def _forward(self, slot, start, tokens):
        size, seen, entries = self.block_size, [], []
        for group, window in enumerate(self.windows):
            oldest = oldest_seen(start, window)
            blocks = range(oldest // size, -(-start // size))
            stored = [entry - group for block in blocks for entry in self.pages[self.table[group, slot, block]]]
            seen.append(stored[oldest % size :][: start - oldest])
        for position, token in enumerate(tokens, start):
            entries.append(hash((token, *map(tuple, seen))))
            for group, window in enumerate(self.windows):
                self.pages[self.table[group, slot, position // size]][position % size] = entries[-1] + group
                seen[group].append(entries[-1])
                if len(seen[group]) == window:
                    del seen[group][0]
        return entries

    def _sample(self, index, slot, entries, fed, drafts, result):
        sampling, drawn = self.sampling[slot], []
        for row in range(len(entries) - 1 - drafts, len(entries)):
            if drawn and drawn[-1][0] != fed[row]:
                break
            token = token_from(entries[row], sampling)
            drawn.append((token, None if sampling.logprobs is None else score_from(entries[row], token)))
        self.last_tokens[slot] = None if drafts else drawn[0][0]
        result.tokens.append(drawn[0][0])
        if drawn[0][1]:
            result.scores[index] = drawn[0][1]
        if drafts:
            result.following[index] = drawn[1:]
