"""What a worker records. It takes counts from plans and messages, and never a token."""

from time import monotonic_ns

from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import Stats
from ekiden.core.plan import Plan
from ekiden.flight.format import BARE_EVENT, EVENT, HEADER_BYTES, Kind
from ekiden.flight.recorder import Recorder

SLOTS = 32768  # about 4,000 steps

# Looked up once: `enter` runs several times a step.
_pack_bare, _EVENT_BYTES, _BATCH = BARE_EVENT.pack_into, EVENT.size, Kind.BATCH


class WorkerRecorder(Recorder):
    """Only the loop's thread enters phases, also for work that it hands to another thread."""

    def __init__(self, slots: int = SLOTS) -> None:
        super().__init__("worker", slots)
        # For the watchdog: the phase now, its step, and a number that changes whenever a phase begins.
        self.position = Kind.START, 0, 0
        self._stage, self._preemptions = "", 0

    def stage(self, name: str) -> None:
        """A stage of start-up begins, or goes on."""
        if name != self._stage:
            self._stage = name
            self.note(Kind.START, name)

    def enter(self, phase: Kind, step: int = 0) -> None:
        """Step 0 stands for none."""
        number = next(self._numbers)
        offset = HEADER_BYTES + number % self._slots * _EVENT_BYTES
        _pack_bare(self._ring, offset, number, monotonic_ns(), phase, step, number)
        self.position = phase, step, number

    def batch(self, step: int, plan: Plan, stats: Stats) -> None:
        self.note(_BATCH, "", len(plan.slots), len(plan.tokens), stats.pages_held, stats.waiting, step)
        if stats.preemptions > self._preemptions:
            self.note(Kind.PREEMPTED, "", stats.preemptions - self._preemptions, step=step)
            self._preemptions = stats.preemptions

    def transfer(self, event: object) -> None:
        """Takes any message or action, and records those of a handoff."""
        match event:
            case handoff.TellOwner(_, message) | handoff.TellReader(_, message):
                self.transfer(message)
            case handoff.Ask(fetch):
                self._note_fetch(Kind.ASK, fetch)
            case handoff.Offer(fetch, pages=pages) if pages:
                self._note_fetch(Kind.OFFER, fetch, len(pages))
            case handoff.StartRead((fetch, _), pairs=pairs):
                self._note_fetch(Kind.READ, fetch, len(pairs))
            case handoff.Release(fetch):
                self._note_fetch(Kind.RELEASE, fetch)
            case handoff.Verdict(fetch, held=held):
                self._note_fetch(Kind.VERDICT, fetch, held)
            case handoff.Abandon(fetch):
                self._note_fetch(Kind.MISS, fetch)

    def read_ended(self, ticket: handoff.Ticket, succeeded: bool) -> None:
        self._note_fetch(Kind.READ_ENDED, ticket[0], succeeded)

    def _note_fetch(self, kind: Kind, fetch: handoff.Id, value: int = 0) -> None:
        reader, counter = fetch
        self.note(kind, reader, counter % 2**32, value)  # a peer may send any number
