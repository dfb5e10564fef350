"""A runner without tensors, whose every token depends on every cache entry that it reads."""

from ekiden.core.messages import Scored
from ekiden.core.plan import StepResult

VOCAB_SIZE = 50


def entry_after(entries, token):
    """Like real KV, an entry depends on all the entries before it. Hashes of ints are the same in every process."""
    return hash((*entries, token))


def token_from(entry, sampling):
    return hash((entry, sampling.seed)) % VOCAB_SIZE


def score_from(entry, token):
    return Scored(float(hash((entry, token)) % 1000), 1, [], [])


def serial_run(submit):
    """The tokens and prompt scores that a request must get."""
    sampling, tokens, entries = submit.sampling, list(submit.tokens), []
    while True:
        entries.append(entry_after(entries, tokens[len(entries)]))
        if len(entries) < len(tokens):
            continue
        if len(tokens) - submit.prompt_len >= sampling.max_tokens:
            break
        tokens.append(token_from(entries[-1], sampling))
        if tokens[-1] in sampling.stop_token_ids:
            break
    scored = submit.prompt_len - 1 if sampling.prompt_logprobs is not None else 0
    return tokens[len(submit.tokens) :], [score_from(entries[at], tokens[at + 1]) for at in range(scored)]


class FakeRunner:
    def __init__(self, pages, block_size):
        self.block_size = block_size
        self.pages = [[-1] * block_size for _ in range(pages)]
        self.table, self.last_tokens, self.sampling = {}, {}, {}

    def written_pages(self, plan):
        table = self.table | {(slot, block): page for _, slot, block, page in plan.table_writes}
        return {target for _, target in plan.page_copies} | {
            table[slot, position // self.block_size]
            for slot, end, count in zip(plan.slots, plan.ends, plan.counts, strict=True)
            for position in range(end - count, end)
        }

    def run(self, plan):
        self.sampling |= {admission.slot: admission.sampling for admission in plan.admissions}
        self.table |= {(slot, block): page for _, slot, block, page in plan.table_writes}
        for source, target in plan.page_copies:
            self.pages[target] = list(self.pages[source])
        result, tokens, rows = StepResult([]), iter(plan.tokens), []
        for slot, end, count in zip(plan.slots, plan.ends, plan.counts, strict=True):
            pages = [self.pages[self.table[slot, block]] for block in range(-(-end // self.block_size))]
            entries = [entry for page in pages for entry in page][: end - count]
            for position in range(end - count, end):
                token = next(tokens)
                entries.append(entry_after(entries, self.last_tokens[slot] if token < 0 else token))
                pages[position // self.block_size][position % self.block_size] = entries[-1]
            rows += entries[end - count :]
            self.last_tokens[slot] = token_from(entries[-1], self.sampling[slot])
            if self.sampling[slot].logprobs is not None:
                result.scores[len(result.tokens)] = score_from(entries[-1], self.last_tokens[slot])
            result.tokens.append(self.last_tokens[slot])
        for scoring in plan.prompt_scoring:
            result.prompt_scores[scoring.entry] = list(map(score_from, rows[scoring.first_row :], scoring.targets))
        return result
