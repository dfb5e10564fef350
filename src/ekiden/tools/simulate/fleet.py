"""A front and its workers, serving a trace in simulated time."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ekiden.core.cluster_config import FleetOptions
from ekiden.core.errors import EkidenError
from ekiden.core.messages import Sampling, Submit, Update
from ekiden.core.routing.dispatcher import Dispatcher, Request
from ekiden.tools.bench.outcomes import Goals, Outcome, Summary, fitting, summarize_trace
from ekiden.tools.bench.trace import Arrival
from ekiden.tools.simulate.clock import Clock
from ekiden.tools.simulate.costs import Work
from ekiden.tools.simulate.machine import Machine
from ekiden.tools.simulate.node import FRONT, Node


class Fleet:
    """It serves one trace. The front and the messages take no time."""

    def __init__(self, machine: Machine, options: FleetOptions, skips: bool = True) -> None:
        self.machine, self.options, self.skips, self.clock = machine, options, skips, Clock()
        self.step_seconds: Callable[[Work], float] = machine.rates.seconds
        self.dispatcher: Dispatcher[Request] = Dispatcher(options.routing(), patience_sec=0)
        self.nodes = {str(id): Node(self, str(id), role, machine) for id, role in enumerate(options.roles())}
        for node in self.nodes.values():
            self.dispatcher.join(node.info, node.id, 0.0)
        self.outcomes: list[Outcome] = []  # in the order of their ends
        self.gaps_sec: Counter[float] = Counter()
        self.too_long = 0

    def serve(
        self, trace: Sequence[Arrival], concurrency: int | None = None, unless: tuple[Goals, float] | None = None
    ) -> bool:
        """With a `concurrency` the trace's times are ignored, and each request that ends is followed by the next.

        It gives up, and returns False, as soon as the goals of `unless` cannot be met for that share of the requests.
        """
        limits = self.machine.limits()
        kept = fitting(trace, limits.max_seq_len, limits.max_prompt_len)
        self.too_long, later, hopes = len(trace) - len(kept), iter(kept[concurrency:] if concurrency else ()), len(kept)
        for arrival in kept[:concurrency]:
            self.clock.at(0.0 if concurrency else arrival.at_sec, partial(self._submit, arrival))
        for index in range(len(kept)):
            while len(self.outcomes) == index:
                self.clock.advance()
            if following := next(later, None):
                self._submit(following)
            if unless:
                hopes -= not unless[0].met_by(self.outcomes[index])
                if hopes / len(kept) < unless[1]:
                    return False
        return True

    def summarize(self, goals: Goals) -> Summary:
        return summarize_trace(self.outcomes, self.gaps_sec, self.too_long, goals)

    def on_update(self, worker_id: str, update: Update) -> None:
        now_sec = self.clock.now_sec
        self.dispatcher.on_update(worker_id, update, now_sec)
        for request in self.dispatcher.take_changed():
            if request.started_sec is None:
                raise EkidenError(f"a simulated request failed: {request.finished}")
            lengths = request.submit.prompt_len, request.submit.sampling.max_tokens
            times = request.arrived_sec, request.started_sec, now_sec
            self.outcomes.append(Outcome(*times, *lengths, request.started.cached_tokens))

    def _submit(self, arrival: Arrival) -> None:
        tokens: list[int] = []
        for id, length in arrival.parts:
            tokens += [id] * length
        submit = Submit(0, tokens, len(tokens), Sampling(max_tokens=arrival.output_len))
        self.dispatcher.submit(Request(submit, incremental=False), self.clock.now_sec)
        for worker_id, commands in self.dispatcher.take_commands().items():
            for command in commands:
                assert isinstance(command, Submit)  # no worker is lost, nor is any of its updates
                self.nodes[worker_id].receive(FRONT, command)
        tokens.clear()  # only a move would need them again, and an overloaded fleet queues most of the trace
