"""Drives a real worker in this process, step by step, so that a test decides what shares a batch."""

import random
import select
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import msgspec

from ekiden.core.config import parse_options
from ekiden.core.engine import Engine
from ekiden.core.intake import Limits
from ekiden.core.messages import Launch, Sampling, Submit
from ekiden.front.drafter import fetch_drafter
from ekiden.tools.bench.run import read_spec

CLIENT = b"test"
NO_DRAFTS = {"max_draft_len": 0}


@dataclass
class Output:
    """All that a client learns of a request. `==` compares tokens and logprob bits."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    reason: str | None = None
    cached_tokens: int = field(default=0, compare=False)
    message: str = field(default="", compare=False)


def random_tokens(seed, length, vocab_size=1003):
    return random.Random(seed).choices(range(vocab_size), k=length)


def request(tokens, priority=0.5, cache_salt="", **sampling):
    return Submit(0, list(tokens), len(tokens), Sampling(**sampling), priority, cache_salt)


class Driver:
    def __init__(self, worker):
        self.worker, self.engine = worker, worker.engine
        self.outputs = {}
        self._ids = count()

    @property
    def stats(self):
        return self.engine.stats()

    def restart(self, pages=None, kv=None, identity=None, store=None, **options):
        """A new engine on the same runner, which is much quicker than a new worker. The pages keep their old bytes."""
        info, setup = self.worker.info, self.worker.runner.ops.setup
        defaults = {
            "max_batch_size": setup.max_sequences,
            "max_num_tokens": setup.max_rows,
            "speculative_config": NO_DRAFTS,
        }
        kv = {"tokens_per_block": info.tokens_per_block, **(kv or {})}
        parsed = parse_options(defaults | options | {"kv_cache_config": kv})
        pages = pages or info.pages
        longest = setup.layout.longest_sequence(pages, info.tokens_per_block, info.max_seq_len)
        limits = Limits(setup.spec.vocab_size, pages, longest, longest, setup.layout)
        self.engine = self.worker.engine = Engine(parsed, limits, identity, store)
        self.worker.overlap = not parsed.disable_overlap_scheduler
        return self

    def plain(self, submits):
        """Each request alone, in one chunk, with no reuse, overlap or speculation."""
        return self.restart(kv={"enable_block_reuse": False}, disable_overlap_scheduler=True).run_each(submits)

    def watch_plans(self):
        """A list that grows by each plan from now on."""
        plans, schedule = [], self.engine.schedule

        def watched(now_sec):
            if plan := schedule(now_sec):
                plans.append(plan)
            return plan

        self.engine.schedule = watched
        return plans

    def submit(self, submit):
        submit = msgspec.structs.replace(submit, id=next(self._ids))
        self.outputs[submit.id] = Output()
        self.engine.receive(CLIENT, submit, 0.0)
        return submit.id

    def step(self):
        busy, store = self.worker.step(self._collect), getattr(self.worker, "store", None)
        if store and not busy:
            select.select([store.bell], [], [], 0.01)
            store.bell.clear()

    def drain(self, max_steps=20_000):
        for _ in range(max_steps):
            self.step()
            if self.engine.idle:
                assert self.stats.pages_held == 0
                return
        raise AssertionError("the engine makes no progress")

    def run(self, submits):
        ids = [self.submit(submit) for submit in submits]
        self.drain()
        return [self.outputs[id_] for id_ in ids]

    def run_each(self, submits):
        return [self.run([submit])[0] for submit in submits]

    def _collect(self):
        for update in self.engine.take_updates().values():
            for id_, scores in update.prompt_scores:
                self.outputs[id_].prompt_scores += scores
            for started in update.started:
                self.outputs[started.id].cached_tokens = started.cached_tokens
            for index, (id_, token) in enumerate(zip(update.ids, update.tokens, strict=True)):
                assert self.outputs[id_].reason is None
                self.outputs[id_].tokens.append(token)
                if index in update.scores:
                    self.outputs[id_].scores.append(update.scores[index])
            for finished in update.finished:
                assert self.outputs[finished.id].reason is None
                self.outputs[finished.id].reason, self.outputs[finished.id].message = finished.reason, finished.message


@contextmanager
def drive(folder, kv=None, **options):
    from ekiden.worker.worker import Worker
    from tests.support.grammars import GrammarDriver

    spec = read_spec(str(folder))
    options = {"speculative_config": NO_DRAFTS, **options}
    defaults = {"max_batch_size": 64, "max_num_tokens": 1024, "kv_cache_config": {"max_tokens": 16384, **(kv or {})}}
    tokenizer = Path(folder) / "tokenizer.json"
    launch = Launch(str(folder), spec, parse_options(defaults | options), "", 0, tokenizer_file=str(tokenizer))
    launch.drafter = fetch_drafter(spec, launch.options, tokenizer if tokenizer.exists() else None)
    worker = Worker(launch, lambda _: None)
    # Memory that was never written may hold anything.
    worker.runner.pool.fill_(255)  # NaN in every dtype
    try:
        yield GrammarDriver(worker, launch) if tokenizer.exists() else Driver(worker)
    finally:
        worker.runner.ops.close()
        if worker.store:
            worker.store.close()
