"""One incarnation of a worker: the real engine, on two ranks that each run a fake model at their own pace."""

from collections import deque
from copy import copy
from itertools import product

from ekiden.core.engine import Engine
from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import Hello, Update, WorkerInfo
from tests.simulation.transport import Read
from tests.simulation.world import Channel
from tests.support.audit import audit_pages
from tests.support.fake_model import FakeRunner, fake_limits, serial_entries
from tests.support.fake_store import FakeStore

BLOCK, RANKS, TICK_SEC = 16, 2, 0.2


class Node:
    def __init__(self, cluster, address, role, options, pages):
        self.cluster, self.world, self.address = cluster, cluster.world, address
        self.id = f"{address}{len(cluster.incarnations)}"
        limits = fake_limits(pages * len(cluster.windows), BLOCK, cluster.windows)
        self._describe = {"role": role, "pages": limits.pages}
        self._describe |= dict.fromkeys(("max_seq_len", "max_prompt_len"), limits.max_seq_len)
        identity = handoff.Identity(self.id, {}, self.id.encode(), RANKS)
        self.ranks = [FakeRunner(limits.pages, BLOCK, cluster.windows) for _ in range(RANKS)]
        store = FakeStore(self.ranks, self.world.rng, 40, failure_rate=0.05) if self.world.pick("tier") else None
        self.engine = Engine(options, limits, identity, store)
        self.reads, self.unleased, self.link = [], set(), None
        self.alive, self.dead_ranks, self.frozen_until = True, set(), 0.0
        self._depth = 1 if options.disable_overlap_scheduler else 2
        self._steps, self._devices = deque(), [Channel(self.world) for _ in range(RANKS)]
        self._backlog, self._ticking = deque(), False

    @property
    def frozen(self):
        return self.world.now < self.frozen_until

    def later(self, delay_sec, action, *args):
        self.world.after(delay_sec, self.run, action, *args)

    def run(self, action, *args):
        """Everything that happens in the process goes through here, so that a freeze or a crash stops it all."""
        self._backlog.append((action, args))
        self.resume()

    def resume(self):
        while self._backlog and self.alive and not self.frozen:
            action, args = self._backlog.popleft()
            action(*args)

    def on_commands(self, link, commands):
        if link is not self.link:
            return
        for command in commands:
            if isinstance(command, Hello):
                link.to_front(self._info())
            else:
                self.engine.receive(link.client, command, self.world.now)
        self._turn()

    def on_link_lost(self, link):
        self.engine.drop_client(link.client, self.world.now)
        self._turn()

    def on_peer_message(self, sender, message):
        fetched = self.engine.stats().fetched_tokens
        self.engine.receive(sender.encode(), message, self.world.now)
        if self.engine.stats().fetched_tokens > fetched:
            self.world.seen["fetch"] += 1
            self._check_contents()
            assert message.fetch not in self.unleased, "a page was published that was read outside its lease"
        self._turn()

    def on_read_ended(self, read, succeeded):
        self.reads.remove(read)
        self.engine.fetcher.on_read_ended(read.ticket, read.rank, succeeded, self.world.now)
        self._turn()

    def check_transport_write(self, read, page):
        fetch, pool = self.engine.fetcher.fetches.get(read.ticket[0]), self.engine.cache.pool
        assert fetch and page in fetch.targets.values(), "a copy landed in a page that its fetch has given up"
        assert page not in pool.published.values(), "a copy landed in a published page"
        for plan, results in self._steps:
            if results[read.rank] is None:
                assert all(page not in pair[1:] for pair in plan.page_copies), (
                    "a copy landed in a page that a step needs"
                )

    def _turn(self):
        engine, now = self.engine, self.world.now
        engine.tick(now)
        while len(self._steps) < self._depth and (plan := engine.schedule(now)):
            self._steps.append(step := (plan, [None] * RANKS))
            for rank, device in enumerate(self._devices):
                device.send(self.run, self._execute, rank, step)
        audit_pages(engine)
        for action in engine.take_actions():
            self._act(action)
        updates, changes = engine.take_updates(), engine.cache.take_changes()
        if self.link and (changes or self.link.client in updates):
            update = updates.get(self.link.client) or Update(engine.stats())
            update.stats, update.cache_changes = copy(update.stats), changes
            self.link.to_front(update)
        if not engine.idle and not self._ticking:
            self._ticking = True
            self.later(TICK_SEC, self._tick)

    def _tick(self):
        self._ticking = False
        self._turn()

    def _execute(self, rank, step):
        if rank in self.dead_ranks:
            return
        (plan, results), runner, pool = step, self.ranks[rank], self.engine.cache.pool
        for page in runner.written_pages(plan):
            assert pool.holders[page] == 1, "a step wrote to a page that is shared or free"
            assert all(page not in read.targets for read in self.reads), "a step wrote to a page that a copy may write"
        results[rank] = runner.run(plan)
        while self._steps and None not in self._steps[0][1]:
            first, *others = self._steps.popleft()[1]
            assert all(other == first for other in others), "the ranks hold different data"
            self.engine.commit(first, self.world.now)
            self._turn()

    def _act(self, action):
        match action:
            case handoff.TellOwner(owner, message):
                self.cluster.send_to_peer(self.address, owner.address, message)
            case handoff.TellReader(client, message):
                self.world.seen[getattr(message, "reason", "")] += 1
                self.cluster.send_to_peer(self.address, client.decode(), message)
            case handoff.StartRead():
                self.reads += [Read(self, rank, action) for rank in range(RANKS)]
            case handoff.AbortRead(ticket):
                for read in self.reads:
                    read.aborted |= read.ticket == ticket
            case handoff.Exit():
                self.world.seen["exit"] += 1
                self.cluster.crash(self)

    def _check_contents(self):
        for sequence in self.engine._scheduler.running:
            entries = serial_entries(sequence.tokens[: sequence.sealed * BLOCK], self.cluster.windows)
            for runner, (group, run) in product(self.ranks, enumerate(sequence.runs)):
                held = [
                    entry - group for index in range(run.first, sequence.sealed) for entry in runner.pages[run[index]]
                ]
                assert held == entries[run.first * BLOCK :], "wrong data was published"

    def _info(self):
        version, blocks = self.engine.cache.follow()
        hardware = {"pid": 0, "device": "", "device_name": "", "kernels": "", "dtype": "", "cpu_threads": 1}
        return WorkerInfo(
            id=self.id,
            tokens_per_block=BLOCK,
            context_length=4096,
            stats=copy(self.engine.stats()),
            cached_blocks=blocks,
            cache_version=version,
            **hardware,
            **self._describe,
        )
