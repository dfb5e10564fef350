"""One rank's copy of one offer, a page at a time, with a gap between taking a page and putting it down."""

from ekiden.core.handoff.fetcher import STOP_SEC
from tests.simulation.world import TIMEOUT_SEC


class Read:
    def __init__(self, node, rank, action):
        self.node, self.rank, self.ticket, self.aborted = node, rank, action.ticket, False
        self.targets = {target for _, target in action.pairs}
        self._pairs, self._owner = list(action.pairs), self.find_owner(action)
        self._lease_id = node.engine.fetcher.fetches[self.ticket[0]].lease
        node.later(self._pause_sec(), self._take)

    def find_owner(self, action):
        return self.node.cluster.incarnations[action.source.decode()]

    def fetch_page(self, page):
        """Shared memory outlives its owner. TCP fails with it, and waits while it is frozen."""
        owner = self._owner
        if not self.node.cluster.shared_memory and self.rank in owner.dead_ranks:
            return None
        return list(owner.ranks[self.rank].pages[page])

    def _take(self):
        node = self.node
        if self.aborted or node.world.strikes("failed copy"):
            node.on_read_ended(self, False)
        elif self._owner.frozen and not self._owner.dead_ranks and not node.cluster.shared_memory:
            node.later(0.1, self._take)
        elif (data := self.fetch_page(self._pairs[-1][0])) is None:
            node.on_read_ended(self, False)
        else:
            self._check_lease()
            # A staged page lands even after an abort.
            stuck_sec = node.world.rng.uniform(STOP_SEC, STOP_SEC + 3 * TIMEOUT_SEC)
            node.later(stuck_sec if node.world.strikes("stuck copy") else self._pause_sec(), self._put, data)

    def _check_lease(self):
        """Reading an unleased page is allowed. Publishing it is not, even if its bytes happen to be right."""
        lease = self._owner.engine.lender.leases.get(self.ticket[0])
        if not (lease and lease.id == self._lease_id and self._pairs[-1][0] in lease.sequence.pages):
            self.node.unleased.add(self.ticket[0])

    def _put(self, data):
        _, target = self._pairs.pop()
        self.node.check_transport_write(self, target)
        self.node.ranks[self.rank].pages[target] = data
        if self._pairs:
            self.node.later(self._pause_sec(), self._take)
        else:
            self.node.on_read_ended(self, True)

    def _pause_sec(self):
        world = self.node.world
        return world.rng.uniform(0, 0.4 if world.strikes("slow copy") else 0.005)
