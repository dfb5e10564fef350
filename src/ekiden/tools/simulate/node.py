"""A worker's loop, in simulated time."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from ekiden.core.engine import Message
from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import Role, Update, WorkerInfo
from ekiden.core.plan import Plan, StepResult
from ekiden.tools.simulate.clock import Clock
from ekiden.tools.simulate.costs import Work, work_of
from ekiden.tools.simulate.machine import Machine
from ekiden.tools.simulate.skipping import OUTPUT_TOKEN, SkippingEngine

FRONT = b"front"
TICK_SEC = 0.1
READ_LATENCY_SEC = 1e-4


class World(Protocol):
    clock: Clock
    nodes: dict[str, "Node"]
    gaps_sec: Counter[float]  # between two tokens of a request
    step_seconds: Callable[[Work], float]
    skips: bool

    def on_update(self, worker_id: str, update: Update) -> None: ...


class Leap(NamedTuple):
    """Steps that only decode. Each takes a little longer than the one before, as the histories grow."""

    steps: int
    first_sec: float
    growth_sec: float

    def seconds(self, steps: int) -> float:
        return steps * self.first_sec + steps * (steps - 1) / 2 * self.growth_sec


class Node:
    def __init__(self, world: World, id: str, role: Role, machine: Machine) -> None:
        self.id, self.busy_sec = id, 0.0
        self._world, self._clock, self._demand = world, world.clock, machine.demand
        options, limits = machine.engine_options(), machine.limits()
        self.engine = SkippingEngine(options, limits, handoff.Identity(id, {}, b""))
        self.engine.follow_cache()
        self.info = WorkerInfo(
            id=id,
            role=role,
            pid=0,
            device="",
            device_name="",
            kernels="",
            dtype=machine.spec.dtype,
            cpu_threads=0,
            tokens_per_block=machine.block_tokens,
            pages=limits.pages,
            context_length=machine.spec.context_length,
            max_seq_len=limits.max_seq_len,
            max_prompt_len=limits.max_prompt_len,
            stats=self.engine.stats(),
        )
        # A GPU's next step is planned while this one runs, so a newcomer waits for both.
        self._depth = 1 if machine.on_cpu or options.disable_overlap_scheduler else 2
        self._page_sec = machine.page_bytes / (1e9 * machine.transfer_gb_per_s)
        self._plans: deque[Plan] = deque()
        self._leap: Leap | None = None  # that comes before those plans
        self._since_sec = 0.0  # when the leap, or else the first plan, began
        self._alarm = 0  # the number of the one that is still meant
        self._reads: set[handoff.Ticket] = set()
        self._link_free_sec = 0.0
        self._last_token_sec: dict[int, float] = {}
        self._ticking = False

    def receive(self, client: bytes, message: Message) -> None:
        self._land()
        self.engine.receive(client, message, self._clock.now_sec)
        self._react()

    def _react(self) -> None:
        self._act()
        if not self._plans:
            self._set_alarm(self._clock.now_sec, self._start)  # after the other messages of this instant

    def _set_alarm(self, time_sec: float, event: Callable[[], None]) -> None:
        self._alarm += 1
        alarm = self._alarm
        self._clock.at(time_sec, lambda: event() if alarm == self._alarm else None)

    def _start(self) -> None:
        self._since_sec = now_sec = self._clock.now_sec
        plan = None
        while len(self._plans) < self._depth and (plan := self.engine.schedule(now_sec)):
            self._plans.append(plan)
        self._act()
        self._report()
        if plan and self._world.skips and (steps := self.engine.skippable()) > 1:
            first_sec = self._seconds(self._plans[0])
            self._leap = Leap(steps, first_sec, (self._seconds(self._plans[0], later=steps) - first_sec) / steps)
            self._set_alarm(now_sec + self._leap.seconds(steps), self._land)
        elif self._plans:
            self._run_step()

    def _land(self) -> None:
        """End a leap after the steps that it has had time for."""
        leap, self._leap = self._leap, None
        if leap is None:
            return
        since_sec = self._since_sec
        steps = bisect_right(range(1, leap.steps + 1), self._clock.now_sec, key=lambda n: since_sec + leap.seconds(n))
        if steps:
            ids, seconds = self.engine.skip(steps), leap.seconds(steps)
            self._since_sec += seconds
            self.busy_sec += seconds
            self._world.gaps_sec[seconds / steps] += steps * len(ids)
            self._last_token_sec.update(dict.fromkeys(ids, self._since_sec))
        self._run_step()

    def _run_step(self) -> None:
        self._set_alarm(self._since_sec + self._seconds(self._plans[0]), self._commit)

    def _seconds(self, plan: Plan, later: int = 0) -> float:
        return self._world.step_seconds(work_of(plan, self._demand, later))

    def _commit(self) -> None:
        self.busy_sec += self._clock.now_sec - self._since_sec
        self.engine.commit(StepResult([OUTPUT_TOKEN] * len(self._plans.popleft().ends)), self._clock.now_sec)
        self._start()

    def _report(self) -> None:
        update = self.engine.take_updates().get(FRONT) or Update(self.engine.stats())
        update.cache_changes = self.engine.take_cache_changes()
        now_sec, last_sec = self._clock.now_sec, self._last_token_sec
        self._world.gaps_sec.update([now_sec - last_sec[id] for id in update.ids if id in last_sec])
        last_sec.update(dict.fromkeys(update.ids, now_sec))
        for finished in update.finished:
            last_sec.pop(finished.id, None)
        self._world.on_update(self.id, update)

    def _act(self) -> None:
        clock, nodes = self._clock, self._world.nodes
        for action in self.engine.take_actions():
            match action:
                case handoff.TellOwner(owner, message):
                    clock.soon(partial(nodes[owner.id].receive, self.id.encode(), message))
                case handoff.TellReader(client, answer):
                    clock.soon(partial(nodes[client.decode()].receive, b"", answer))
                case handoff.StartRead(ticket, pairs=pairs):
                    self._link_free_sec = max(self._link_free_sec, clock.now_sec) + len(pairs) * self._page_sec
                    self._reads.add(ticket)
                    clock.at(self._link_free_sec + READ_LATENCY_SEC, partial(self._end_read, ticket, True))
                case handoff.AbortRead(ticket):
                    clock.soon(partial(self._end_read, ticket, False))
        if not self._ticking and (self.engine.has_deadlines or not (self._plans or self.engine.idle)):
            self._ticking = True
            clock.at(clock.now_sec + TICK_SEC, self._tick)

    def _end_read(self, ticket: handoff.Ticket, succeeded: bool) -> None:
        if ticket in self._reads:
            self._reads.remove(ticket)
            self._land()
            self.engine.on_read_ended(ticket, 0, succeeded, self._clock.now_sec)
            self._react()

    def _tick(self) -> None:
        self._ticking = False
        self._land()
        self.engine.tick(self._clock.now_sec)
        self._react()
