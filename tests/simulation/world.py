"""A clock, an event queue, and the faults that one seed brings."""

import random
from collections import Counter
from heapq import heappop, heappush
from itertools import count

from tests.support.fake_model import FULL, LAYOUTS

TIMEOUT_SEC = 2.0

# A seed has only some kinds of fault, and those often: one kind would otherwise hide the others.
FAULTS = {
    "loss": [0, 0, 0.03, 0.15],
    "duplication": [0, 0.1, 0.7],
    "long delay": [0, 0.1, 0.4],
    "slow copy": [0, 0.2, 0.8],
    "failed copy": [0, 0, 0.05],
    "stuck copy": [0, 0, 0.05],
    "cancellation": [0, 0.1, 0.4],
    "crash": [0, 0, 0, 0.05, 0.3],
    "freeze": [0, 0, 0.15],
    "broken link": [0, 0, 0.05],
}
SETTINGS = FAULTS | {
    "roles": [
        ["context", "generation"],
        ["context", "generation", "generation"],
        ["context", "context", "generation"],
        ["both", "both"],
        ["both", "both", "both"],
    ],
    "pages": [8, 12, 30],  # for each group
    "windows": [FULL] * 3 + LAYOUTS,
    "tier": [False, False, False, True],
    "batch size": [1, 2, 8],
    "pace": [0.001, 0.1, 0.5],
    "priorities": [[0.5], [0.1, 0.5, 0.9]],
    "named peers": [0, 0.5, 1],
    "remembered fetches": [0, 2, 4096],
}
_CALM = {fault: [0] for fault in FAULTS}
# Some faults need several things to coincide, which half of the seeds make likely.
THEMES = [
    *[{}] * 3,
    # Workers with full pools that fetch from each other.
    _CALM | {"roles": [["both", "both"]], "named peers": [1], "pace": [0.001], "pages": [8], "batch size": [8]},
    # Echoes of old messages reach a restarted worker.
    _CALM | {"duplication": [0.85], "crash": [0.25], "pace": [0.4], "named peers": [0], "pages": [30]},
    # Leases are revoked in mid-copy, and asked for again.
    _CALM
    | {"duplication": [0.8], "slow copy": [0.8], "long delay": [0.4], "loss": [0.3], "remembered fetches": [0]}
    | {"priorities": [[0.1, 0.5, 0.9]], "pages": [8], "named peers": [1], "pace": [0.2]},
]


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.seen = Counter()  # of things that happened, to show that the faults and features were exercised
        self._events, self._order = [], count()
        self._choices = SETTINGS | rng.choice(THEMES)
        self.rates = {fault: self.pick(fault) for fault in FAULTS}

    def pick(self, setting):
        return self.rng.choice(self._choices[setting])

    def strikes(self, fault):
        struck = self.rng.random() < self.rates[fault]
        self.seen[fault] += struck
        return struck

    def calm(self):
        self.rates = dict.fromkeys(self.rates, 0)

    def after(self, delay_sec, action, *args):
        heappush(self._events, (self.now + delay_sec, next(self._order), action, args))

    def send_unreliably(self, action, *args):
        if not self.strikes("loss"):
            self.after(self.rng.uniform(0, 1.5 * TIMEOUT_SEC if self.strikes("long delay") else 0.01), action, *args)
        while self.strikes("duplication"):
            self.after(self.rng.uniform(0, self.rng.choice([0.01, 0.5, 3 * TIMEOUT_SEC])), action, *args)

    def run(self, until_sec):
        """Returns whether everything came to rest."""
        while self._events and self._events[0][0] <= until_sec:
            self.now, _, action, args = heappop(self._events)
            action(*args)
        return not self._events


class Channel:
    """Like a connection: late, but in order and at most once."""

    def __init__(self, world):
        self._world, self._busy_until = world, 0.0

    def send(self, action, *args):
        world = self._world
        self._busy_until = max(self._busy_until + 1e-6, world.now + world.rng.uniform(0, 0.02))
        world.after(self._busy_until - world.now, action, *args)
