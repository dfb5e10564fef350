"""A tier for fake runners, whose copies land late, and read their pages only then."""


class FakeStore:
    def __init__(self, runners, rng, size, failure_rate=0.0):
        self._runners, self._rng, self._size, self._failure_rate = runners, rng, size, failure_rate
        self.horizon = size // 2
        self._kept, self._unsettled, self._saves, self.loads = {}, {}, [], {}

    def __contains__(self, key):
        return key in self._kept

    def touch(self, key):
        if key in self._kept:
            self._kept[key] = self._kept.pop(key)
        return key in self._kept

    def room(self):
        return 4 - len(self._saves)

    def save(self, entries):
        self._saves += entries

    def saved(self):
        while self._saves and self._rng.random() < 0.7:
            key, page = self._saves.pop(0)
            self._unsettled[key] = [list(runner.pages[page]) for runner in self._runners]
            yield key, page

    def settle(self, key, keep):
        data = self._unsettled.pop(key)
        if keep:
            self._kept[key] = data
        if len(self._kept) > self._size:
            del self._kept[next(iter(self._kept))]

    def load(self, ticket, entries):
        self.loads[ticket] = entries

    def abort(self, ticket):
        assert ticket in self.loads

    def loaded(self):
        for ticket in [ticket for ticket in self.loads if self._rng.random() < 0.5]:
            whole = True
            for key, page in self.loads.pop(ticket):
                whole &= key in self._kept and self._rng.random() >= self._failure_rate
                for rank, runner in enumerate(self._runners):
                    runner.pages[page] = list(self._kept[key][rank]) if whole else [0] * runner.block_size
            yield ticket, whole
