"""A whole cluster in one thread: the real dispatcher and engines, under the faults of one seed.

`python -m tests.simulation.cluster FIRST [LAST]` runs those seeds.
"""

import sys
from collections import Counter
from unittest import mock

from msgspec import structs

from ekiden.core.cluster_config import RouterConfig, Routing
from ekiden.core.config import parse_options
from ekiden.core.handoff import lender
from ekiden.core.messages import FetchOrder, Hello, Peer, Sampling, Submit, WorkerInfo
from ekiden.core.routing.dispatcher import MAX_MOVES, Dispatcher, Request
from tests.simulation.node import BLOCK, Node
from tests.simulation.world import SETTINGS, TIMEOUT_SEC, Channel, World
from tests.support.driver import random_tokens
from tests.support.fake_model import VOCAB_SIZE, serial_run

REQUESTS = 20


class Link:
    """One connection between the front and a worker."""

    def __init__(self, cluster, node):
        self._cluster, self.node, self.open = cluster, node, True
        self.client = f"front {cluster.world.now}".encode()
        self._down, self._up = Channel(cluster.world), Channel(cluster.world)

    def to_worker(self, commands):
        self._down.send(self.node.run, self.node.on_commands, self, commands)

    def to_front(self, reply):
        self._up.send(self._cluster.on_reply, self, reply)


class Cluster:
    def __init__(self, seed):
        self.world = World(seed)
        self.rng = rng = self.world.rng
        self.windows = self.world.pick("windows")
        self.shared_memory = rng.random() < 0.5
        self._named_peers, self._priorities = self.world.pick("named peers"), self.world.pick("priorities")
        router = RouterConfig(type=rng.choice(["round_robin", "load_balancing", "kv_cache_aware", "conversation"]))
        routing = Routing(context=router, generation=router, max_local_tokens=rng.choice([0, 0, 30]))
        self.dispatcher = Dispatcher(routing, patience_sec=60)
        self.incarnations, self.nodes, self.links, self._recipes = {}, {}, {}, {}
        self.requests, self.endings, self.cancelled = [], Counter(), set()
        for address, role in zip("abc", self.world.pick("roles"), strict=False):
            self._recipes[address] = role, self._random_options(), self.world.pick("pages")
            self._start(address)

    def run(self):
        at_sec, pace_sec = 0.1, self.world.pick("pace")
        for _ in range(REQUESTS):
            at_sec += self.rng.expovariate(1 / pace_sec)
            self.world.after(at_sec, self._submit)
            self.world.after(at_sec + self.rng.uniform(0, 1), self._misfortune)
        self.world.after(at_sec + 10, self.world.calm)
        assert self.world.run(until_sec=at_sec + 150), "the cluster never came to rest"
        self._check_requests()
        self._check_clean()
        return self.world.seen

    def send_to_peer(self, sender, address, message):
        """To whoever has the address when the message arrives."""
        self.world.send_unreliably(lambda: (node := self.nodes[address]).run(node.on_peer_message, sender, message))

    def crash(self, node):
        if node.alive:
            node.alive, node.dead_ranks = False, {0, 1}
            self.world.after(self.rng.uniform(0, 0.3), self._disconnect, node)
            self.world.after(self.rng.uniform(0, 1.5), self._start, node.address)

    def on_reply(self, link, reply):
        if not link.open:
            return
        if isinstance(reply, WorkerInfo):
            self.dispatcher.join(reply, link.node.address, self.world.now)
        else:
            self.dispatcher.on_update(link.node.id, reply, self.world.now)
        self._flush()

    def _random_options(self):
        return parse_options(
            {
                "max_batch_size": self.world.pick("batch size"),
                "max_num_tokens": self.rng.choice([20, 40, 500]),
                "disable_overlap_scheduler": self.rng.random() < 0.3,
                "speculative_config": {"max_draft_len": self.rng.choice([0, 0, 4]), "adaptive": False},
                "kv_cache_config": {"tokens_per_block": BLOCK, "enable_block_reuse": self.rng.random() < 0.9},
                "cache_transceiver_config": {"kv_transfer_timeout_ms": int(1000 * TIMEOUT_SEC)},
            }
        )

    def _start(self, address):
        node = self.nodes[address] = Node(self, address, *self._recipes[address])
        self.incarnations[node.id] = node
        self._connect(node)

    def _connect(self, node):
        if node.alive:
            node.link = self.links[node.id] = Link(self, node)
            node.link.to_worker([Hello(follow_cache=True)])

    def _disconnect(self, node):
        if link := self.links.pop(node.id, None):
            link.open, node.link = False, None
            self.dispatcher.leave(node.id, self.world.now)
            self._flush()
            node.later(self.rng.uniform(0, 0.3), node.on_link_lost, link)
            node.later(0.5, self._connect, node)

    def _misfortune(self):
        world, node = self.world, self.rng.choice(list(self.nodes.values()))
        if world.strikes("crash"):
            # The first rank may go on answering for a moment after the second has died.
            node.dead_ranks.add(1)
            world.after(self.rng.choice([0, 0.5]), self.crash, node)
        elif world.strikes("freeze") and not node.frozen:
            duration_sec = self.rng.uniform(0, 3 * TIMEOUT_SEC)
            node.frozen_until = world.now + duration_sec
            world.after(duration_sec + 1e-6, node.resume)
            if duration_sec > 2 * TIMEOUT_SEC:
                world.after(2 * TIMEOUT_SEC, self._disconnect, node)
        elif world.strikes("broken link"):
            self._disconnect(node)

    def _submit(self):
        rng, room = self.rng, min(SETTINGS["pages"]) * BLOCK
        length = rng.choice([rng.randint(1, 100), 32, 33, 49, 81])
        stem = random_tokens(rng.randrange(3), rng.randint(0, length), VOCAB_SIZE)
        sampling = Sampling(
            max_tokens=rng.choice([0, 1, 3, 3, 8, 8, 8, room - length]),
            seed=rng.randrange(100),
            top_k=rng.choice([0, 2]),
            stop_token_ids=rng.choice([(), (7,)]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        tokens = stem + random_tokens(rng.random(), length - len(stem), VOCAB_SIZE)
        submit = Submit(0, tokens, length, sampling, priority=rng.choice(self._priorities))
        if rng.random() < self._named_peers:
            # As with `disaggregated_params`: any peer at all, so that workers also fetch from each other.
            peer = rng.choice(list(self.nodes.values()))
            submit.fetch = FetchOrder(Peer(peer.id, peer.address), max_tokens=rng.choice([None, None, None, 48]))
        self.requests.append(request := Request(submit, conversation=str(rng.randrange(4))))
        self.dispatcher.submit(request, self.world.now)
        if self.world.strikes("cancellation"):
            self.world.after(rng.expovariate(1 / rng.choice([0.03, 0.5])), self._cancel, request)
        self._flush()

    def _cancel(self, request):
        if self.dispatcher.cancel(request):
            self.cancelled.add(request)
        self._flush()

    def _flush(self):
        for worker_id, commands in self.dispatcher.take_commands().items():
            self.links[worker_id].to_worker([structs.replace(command) for command in commands])
        self.endings.update(request for request in self.dispatcher.take_changed() if request.finished)

    def _check_requests(self):
        for request in self.requests:
            tokens, prompt_scores = serial_run(request.submit, self.windows)
            assert request.tokens == tokens[: len(request.tokens)], "a request got wrong tokens"
            assert self.endings[request] == (request not in self.cancelled), "a request did not end exactly once"
            if request.finished and request.finished.reason == "error":
                assert request.moves == MAX_MOVES, request.finished.message
            elif request.finished:
                assert (request.tokens, request.prompt_scores) == (tokens, prompt_scores), "a reply is wrong"
                assert request.started.cached_tokens < max(request.submit.prompt_len, 1)
            self.world.seen.update(request=1, move=request.moves)

    def _check_clean(self):
        router = self.dispatcher.router
        assert router.members.keys() == {node.id for node in self.nodes.values()}
        for node in self.nodes.values():
            stats, member = node.engine.stats(), router.members[node.id]
            assert node.engine.idle and (stats.pages_held, stats.running, stats.waiting) == (0, 0, 0), "pages leaked"
            assert (member.requests, member.tokens, member.queued_tokens) == (0, 0, 0), "the router's load leaked"
            assert router.index._caches[node.id].keys == set(node.engine.cache.follow()[1]), "the index is wrong"
            self.world.seen.update(
                preemption=stats.preemptions,
                miss=stats.missed_fetches,
                reload=stats.reloaded_tokens,
                draft=stats.accepted_tokens,
            )


def simulate(seed):
    """Raises if any check fails; returns counts of what happened."""
    try:
        cluster = Cluster(seed)
        # Often a short memory, so that the protocol has to be right without it.
        with mock.patch.object(lender, "REMEMBERED_FETCHES", cluster.world.pick("remembered fetches")):
            return cluster.run()
    except Exception as error:
        error.add_note(f"replay it with: python -m tests.simulation.cluster {seed}")
        raise


if __name__ == "__main__":
    seen = sum(map(simulate, range(int(sys.argv[1]), int(sys.argv[-1]) + 1)), Counter())
    print("\n".join(f"{count:9} {name}" for name, count in seen.most_common() if name))
