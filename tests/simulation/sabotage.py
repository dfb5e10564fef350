"""Ways to break each rule of the handoff. The simulation must catch every one.

`python -m tests.simulation.sabotage` finds the first seed that does, and the check that fires.
"""

import sys
from heapq import heappush
from traceback import extract_tb
from unittest.mock import patch

from ekiden.core.handoff.fetcher import Fetcher, Phase
from ekiden.core.handoff.lender import Lender
from ekiden.core.handoff.messages import TellReader, Verdict
from ekiden.core.scheduler import Scheduler
from ekiden.core.sequence import State
from tests.simulation.cluster import simulate
from tests.simulation.transport import Read

SABOTAGES = {}


def replaces(owner, method):
    """The decorated function stands in for the method, and gets the real one as its first argument."""

    def register(fake):
        real = getattr(owner, method)
        SABOTAGES[fake.__name__] = lambda: patch.object(owner, method, lambda *args, **kw: fake(real, *args, **kw))

    return register


@replaces(Fetcher, "_mint")
def rule_1_fetch_ids_start_again_after_a_restart(real, self):
    incarnation, counter = real(self)
    return incarnation[0], counter  # the address


@replaces(Lender, "_mint")
def rule_1_lease_ids_are_reused(real, self):
    return real(self)[0], 0


@replaces(Fetcher, "_addressed")
def rule_2_a_fetch_follows_any_lease(real, self, message):
    fetch = self.fetches.get(message.fetch)
    if fetch and fetch.live and message.lease and not isinstance(message, Verdict):
        fetch.lease = message.lease
    return real(self, message)


@replaces(Lender, "on_release")
def rule_2_an_unknown_lease_counts_as_held(real, self, client, release, now_sec):
    real(self, client, release, now_sec)
    self._actions[-1] = TellReader(client, Verdict(release.fetch, release.lease, True))


@replaces(Fetcher, "on_read_ended")
def rule_3_an_error_is_not_final(real, self, ticket, rank, succeeded, now_sec):
    real(self, ticket, rank, True, now_sec)


@replaces(Fetcher, "_addressed")
def rule_3_a_late_held_is_believed(real, self, message):
    known = vars(self).setdefault("known", {})
    if fetch := real(self, message):
        known[fetch.id] = fetch
    elif isinstance(message, Verdict) and message.held and (fetch := known.get(message.fetch)):
        if fetch.phase is not Phase.STOPPING or fetch.sequence.state is not State.RUNNING:
            return None
        self.fetches[fetch.id], fetch.phase = fetch, Phase.CHECKING
    return fetch


@replaces(Lender, "on_stopping")
def rule_4_pages_are_taken_without_revoking(real, self, sequence):
    lease = self.leases.get(sequence.lent_for)
    if lease and lease.next_block == lease.blocks:
        del self.leases[sequence.lent_for]
        self._remember(sequence.lent_for, lease.id)
    else:
        real(self, sequence)


@replaces(Read, "fetch_page")
def rule_4_a_dead_rank_reads_as_zeros(real, self, page):
    return [0] * 16 if self.rank in self._owner.dead_ranks else real(self, page)


@replaces(Read, "find_owner")
def rule_5_mappings_are_kept_by_address(real, self, action):
    return vars(self.node).setdefault("mappings", {}).setdefault(action.owner.address, real(self, action))


@replaces(Fetcher, "on_read_ended")
def rule_6_only_the_first_rank_confirms_a_stop(real, self, ticket, rank, succeeded, now_sec):
    if fetch := self.fetches.get(ticket[0]):
        real(self, ticket, rank, succeeded, now_sec)
        if fetch.reads and fetch.phase is Phase.STOPPING and all(rank for _, rank in fetch.reads):
            fetch.reads.clear()
            self._close_if_stopped(fetch)


@replaces(Fetcher, "room")
def rule_7_no_ask_is_refused(real, self):
    return sys.maxsize


@replaces(Scheduler, "add")
def rule_7_asks_queue_with_local_requests(real, self, sequence):
    sequence.state = State.WAITING
    heappush(self._waiting, (sequence.order[0], True, sequence.order[1], sequence))


@replaces(Lender, "_revoke")
def rule_8_leases_never_expire(real, self, lease, reason, now_sec):
    if reason != "the lease expired":
        real(self, lease, reason, now_sec)


@replaces(Fetcher, "_avoid")
def rule_8_fetches_never_time_out(real, self, fetch, reason, *times):
    if "silent" not in reason:
        real(self, fetch, reason, *times)


@replaces(Fetcher, "_quarantine")
def rule_8_pages_are_reused_instead_of_quarantined(real, self, fetch, now_sec):
    fetch.reads.clear()
    self._close_if_stopped(fetch)


def first_failure(name, seeds):
    """The first seed that fails under the sabotage, and how."""
    with SABOTAGES[name]():
        for seed in seeds:
            try:
                simulate(seed)
            except Exception as error:
                # A crash of the product is a failure too, but one of the sabotage is a mistake here.
                if not isinstance(error, AssertionError) and extract_tb(error.__traceback__)[-1].filename == __file__:
                    raise
                return seed, str(error).partition("\n")[0]
    return None


if __name__ == "__main__":
    for name in SABOTAGES:
        if name.startswith(tuple(sys.argv[2:]) or ""):
            print(name, first_failure(name, range(int(sys.argv[1]))), flush=True)
