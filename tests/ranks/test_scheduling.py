"""Pools and pipelines on the fake model: two workers run the real loop, fetch from each other, and are audited."""

import random
from collections import Counter, deque
from unittest import mock

import pytest
from msgspec import structs

from ekiden.core.config import parse_options
from ekiden.core.engine import Engine
from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import Cancel, FetchOrder, Peer
from ekiden.core.ranks.pools import Pools, slots_of
from ekiden.core.ranks.split import Split
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker.worker import Worker
from tests.support.audit import audit_pages
from tests.support.driver import CLIENT, Driver, random_tokens, request
from tests.support.fake_model import FULL, LAYOUTS, VOCAB_SIZE, FakeRunner, fake_limits, serial_run

BLOCK, SEEDS, REQUESTS = 16, 60, 24


class FakeRanks(FakeRunner):
    """One stage of all pools. Its pages are numbered across them."""

    def __init__(self, pools, pages, slots, windows):
        super().__init__(pools * pages, BLOCK, windows)
        self._first_page = {slot: pool * pages for pool in range(pools) for slot in slots_of(slots, pools, pool)}

    def run(self, plan):
        first = self._first_page
        writes = [(group, slot, block, first[slot] + page) for group, slot, block, page in plan.table_writes]
        copies = [(slot, first[slot] + source, first[slot] + target) for slot, source, target in plan.page_copies]
        return super().run(structs.replace(plan, table_writes=writes, page_copies=copies))


class FakePipeline:
    """The first stage runs a plan as soon as it hears of it, and the last only when the result is needed."""

    ops = mock.Mock(asynchronous=False)

    def __init__(self, stages, options):
        self.stages, self._options = stages, options
        self._early, self._unread = deque(), None

    def announce(self, plan):
        assert len(plan.tokens) <= self._options.max_num_tokens and len(set(plan.slots)) == len(plan.slots)
        assert plan.slots == sorted(plan.slots, key=self.stages[0]._first_page.get), "rows must be in rank order"
        assert len(self.stages) == 1 or min(plan.tokens) >= 0
        self._early.append([stage.run(plan) for stage in self.stages[1:]])

    def forward(self, plan):
        self._plan = plan

    def sample(self):
        assert self._unread is None
        self._unread = self._plan

    @property
    def has_unread_step(self):
        return self._unread is not None

    def wait(self):
        pass

    def read(self):
        result, self._unread = self.stages[0].run(self._unread), None
        assert all(early == result for early in self._early.popleft()), "the stages hold different data"
        return result


class Node(Driver):
    def __init__(self, name, rng, windows):
        self.name, self.reads, self.rng, self._view = name, [], rng, None
        pools, stages = rng.choice([(1, 2), (1, 3), (2, 1), (3, 1), (2, 2)])
        options = parse_options(
            {
                "tensor_parallel_size": pools,
                "pipeline_parallel_size": stages,
                "enable_attention_dp": True,
                "max_batch_size": rng.choice([3, 7, 16]),
                "max_num_tokens": rng.choice([7, 40, 500]),
                "disable_overlap_scheduler": rng.random() < 0.3,
                "speculative_config": {"max_draft_len": rng.choice([0, 4]), "adaptive": False},
                "kv_cache_config": {"tokens_per_block": BLOCK, "enable_block_reuse": rng.random() < 0.9},
            }
        )
        self.split, limits = Split.of(options), fake_limits(rng.choice([8, 12, 30]) * len(windows), BLOCK, windows)
        identities = [handoff.Identity(name, {}, bytes([pool]), stages, pool, pools) for pool in range(pools)]
        engine = Pools(options, limits, identities) if pools > 1 else Engine(options, limits, identities[0])
        self.engines, self.pages = getattr(engine, "engines", [engine]), limits.pages
        self.slots = [slots_of(options.max_batch_size, pools, pool) for pool in range(pools)]
        self.stages = [FakeRanks(pools, limits.pages, options.max_batch_size, windows) for _ in range(stages)]
        worker = Worker.__new__(Worker)
        vars(worker).update(engine=engine, runner=FakePipeline(self.stages, options), recorder=WorkerRecorder())
        vars(worker).update(overlap=stages == 1 and not options.disable_overlap_scheduler, _stages=stages)
        vars(worker).update(wait_for=lambda work: work(), _announced=deque(), _scheduled=0, _started=0, _committed=0)
        super().__init__(worker)

    def turn(self, peer, mail):
        """Time stands still, so nothing is rescued by a deadline."""
        while mail[self.name] and self.rng.random() < 0.8:
            self.engine.receive(peer.name.encode(), mail[self.name].popleft(), 0.0)
        for read in [read for read in self.reads if self.rng.random() < 0.4]:
            self._copy(peer, *read)
        self.engine.tick(0.0)
        self.step()
        for action in self.engine.take_actions():
            if isinstance(action, handoff.StartRead):
                self.reads += [(action, rank) for rank in self.split.ranks_of(action.ticket[0][1] % self.split.pools)]
            elif isinstance(action, handoff.TellOwner | handoff.TellReader):
                mail[peer.name].append(action.message)
        for engine, slots in zip(self.engines, self.slots, strict=True):
            audit_pages(engine, slots)
        self._follow_cache()

    def _copy(self, peer, read, rank):
        self.reads.remove((read, rank))
        stage, pool = divmod(rank, self.split.pools)
        for theirs, ours in read.pairs:
            page = peer.stages[0].pages[read.source[0] * peer.pages + theirs]
            self.stages[stage].pages[pool * self.pages + ours] = list(page)
        self.engine.on_read_ended(read.ticket, rank, True, 0.0)

    def _follow_cache(self):
        """As a front does that joins at some point."""
        if self._view is None and self.rng.random() < 0.1:
            version, keys = self.engine.follow_cache()
            self._view = version, set(keys)
        if changes := self.engine.take_cache_changes():
            assert changes.version == self._view[0] + 1
            self._view = changes.version, self._view[1].union(changes.stored).difference(changes.removed)
        if self._view and self.rng.random() < 0.1:
            assert self._view[1] == set(self.engine.follow_cache()[1]), "a front's index is wrong"


def random_request(rng, peer):
    length = rng.choice([rng.randint(1, 100), 32, 33, 49, 81])
    stem = random_tokens(rng.randrange(3), rng.randint(0, length), VOCAB_SIZE)
    submit = request(
        stem + random_tokens(rng.random(), length - len(stem), VOCAB_SIZE),
        priority=rng.choice([0.1, 0.5, 0.5, 0.9]),
        max_tokens=rng.choice([0, 1, 3, 8, 20, 8 * BLOCK - length]),
        seed=rng.randrange(100),
        top_k=rng.choice([0, 2]),
        stop_token_ids=rng.choice([(), (7,)]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    return structs.replace(submit, fetch=rng.choice([None, FetchOrder(Peer(peer.name, ""))]))


def fuzz(seed):
    rng, sent, cancelled = random.Random(seed), [], set()
    windows, pace = rng.choice([FULL, *LAYOUTS]), rng.choice([0.1, 1])
    nodes, mail = [Node(name, rng, windows) for name in "ab"], {"a": deque(), "b": deque()}
    for _ in range(20_000):
        node, peer = rng.sample(nodes, 2)
        if len(sent) < REQUESTS and rng.random() < pace:
            sent.append((node, node.submit(submit := random_request(rng, peer)), submit))
        if sent and rng.random() < 0.02:
            holder, id_, _ = rng.choice(sent)
            holder.engine.receive(CLIENT, Cancel(id_), 0.0)
            cancelled.add((holder, id_))
        node.turn(peer, mail)
        if len(sent) == REQUESTS and all(each.engine.idle and not mail[each.name] for each in nodes):
            break
    else:
        raise AssertionError("the workers never came to rest")
    for node, id_, submit in sent:
        output, (tokens, prompt_scores) = node.outputs[id_], serial_run(submit, windows)
        assert output.tokens == tokens[: len(output.tokens)], "a request got wrong tokens"
        assert len(output.scores) == (0 if submit.sampling.logprobs is None else len(output.tokens))
        if output.reason or (node, id_) not in cancelled:
            assert (output.tokens, output.prompt_scores) == (tokens, prompt_scores) and output.reason
    assert all((node.stats.pages_held, node.stats.running, node.stats.waiting) == (0, 0, 0) for node in nodes)
    counted = (
        "preemptions",
        "accepted_tokens",
        "fetched_tokens",
        "reused_tokens",
        "missed_fetches",
        "overlapped_steps",
    )
    return Counter({name: sum(getattr(node.stats, name) for node in nodes) for name in counted})


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEEDS, 20))
def test_pools_and_pipelines_change_no_token_and_end_clean(first):
    seen = Counter()
    for seed in range(first, first + 20):
        print("seed", seed)
        seen += fuzz(seed)
    assert len(seen) == 6, f"not every feature was at work: {seen}"
