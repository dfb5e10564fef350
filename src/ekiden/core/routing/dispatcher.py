"""A front's requests, from `submit` to their end on whichever worker survives.

Call an event method, then send what `take_commands` returns and tell the owners of what `take_changed` returns.
A submitted request that is not cancelled ends exactly once: it is among the changed with `finished` set.
"""

from collections import defaultdict

from msgspec import structs

from ekiden.core.cluster_config import Routing
from ekiden.core.messages import Cancel, Command, Finished, Hello, PeerLost, Scored, Started, Submit, Update, WorkerInfo
from ekiden.core.routing.router import Route, Router

MAX_MOVES = 2  # so that a request which kills its worker cannot kill them all


class Request:
    """What was asked, and all that workers have sent for it."""

    def __init__(self, submit: Submit, conversation: str | None = None, incremental: bool = True) -> None:
        self.submit, self.conversation = submit, conversation
        self.incremental = incremental  # whether every token counts as a change, or only the end
        self.tokens: list[int] = []
        self.scores: list[Scored] = []
        self.prompt_scores: list[Scored] = []
        self.started = Started(submit.id, 0, 0.0, 0.0)
        self.started_sec: float | None = None
        self.finished: Finished | None = None
        self.worker = ""  # the latest
        self.moves = 0
        # The dispatcher's own. Each attempt has a new id, so nothing late from an earlier one can be taken for it.
        self.attempt = -1
        self.route: Route | None = None
        self.arrived_sec = self.placed_sec = 0.0


class Dispatcher[R: Request]:
    def __init__(self, routing: Routing, patience_sec: float, pause_sec: float = 0.0) -> None:
        """A request that no live worker can take waits for one to join, for `patience_sec`.

        Workers that one fault of the network cuts off are noticed up to `pause_sec` apart. A request waits that long
        before its last move, or it might spend all of them on those workers.
        """
        self.router = Router(routing)
        self.moved = 0
        self._patience_sec, self._pause_sec = patience_sec, pause_sec
        self._attempts = 0
        self._placed: dict[int, R] = {}  # by attempt
        self._deadlines: dict[R, float] = {}  # of the waiting requests, earliest first
        self._paused: dict[R, float] = {}  # until when, earliest first
        self._commands: defaultdict[str, list[Command]] = defaultdict(list)
        self._changed: dict[R, None] = {}

    @property
    def waiting(self) -> int:
        return len(self._deadlines) + len(self._paused)

    @property
    def next_deadline_sec(self) -> float | None:
        """When `expire` next has something to do."""
        if not (self._deadlines or self._paused):
            return None
        return min(next(iter(times.values())) for times in (self._deadlines, self._paused) if times)

    def take_commands(self) -> dict[str, list[Command]]:
        """By the id of a live worker."""
        commands, self._commands = self._commands, defaultdict(list)
        return commands

    def take_changed(self) -> list[R]:
        changed, self._changed = self._changed, {}
        return list(changed)

    def join(self, info: WorkerInfo, address: str, now_sec: float) -> None:
        """For every `WorkerInfo`, the answers to later `Hello`s included. Its peers reach the worker at `address`."""
        self.router.join(info, address)
        for request in list(self._deadlines):
            self._place(request, now_sec)

    def leave(self, worker_id: str, now_sec: float) -> None:
        """The connection has ended, which makes the worker drop its requests if it still lives."""
        if worker_id not in self.router.members:
            return
        self.router.leave(worker_id)
        self._commands.pop(worker_id, None)
        for other in self.router.members:
            self._commands[other].append(PeerLost(worker_id))
        for request in [request for request in self._placed.values() if request.worker == worker_id]:
            if request.moves == MAX_MOVES:
                self._fail(request, f"{MAX_MOVES + 1} workers have died while they ran this request")
                continue
            self._detach(request)
            request.moves += 1
            self.moved += 1
            if request.moves == MAX_MOVES and self._pause_sec:
                self._paused[request] = now_sec + self._pause_sec
            else:
                self._place(request, now_sec)

    def submit(self, request: R, now_sec: float) -> None:
        request.arrived_sec = now_sec
        self._place(request, now_sec)

    def cancel(self, request: R) -> bool:
        """Returns whether it was still under way."""
        if request.route:
            self._commands[request.worker].append(Cancel(request.attempt))
        elif request not in self._deadlines and request not in self._paused:
            return False
        self._detach(request)
        self._changed.pop(request, None)
        return True

    def expire(self, now_sec: float) -> None:
        for request in [request for request, until_sec in self._paused.items() if until_sec <= now_sec]:
            del self._paused[request]
            self._place(request, now_sec)
        for request in [request for request, deadline_sec in self._deadlines.items() if deadline_sec <= now_sec]:
            self._fail(request, f"no worker that can take this request came up within {self._patience_sec:g} seconds")

    def fail_waiting(self, reason: str) -> None:
        for request in [*self._deadlines, *self._paused]:
            self._fail(request, reason)

    def fail_all(self, reason: str) -> None:
        for request in [*self._placed.values(), *self._deadlines, *self._paused]:
            self.cancel(request)
            self._fail(request, reason)

    def on_update(self, worker_id: str, update: Update, now_sec: float) -> None:
        member = self.router.members.get(worker_id)
        if member is None:
            return
        member.stats = update.stats
        if update.cache_changes and not self.router.index.apply(worker_id, update.cache_changes):
            self._commands[worker_id].append(Hello(follow_cache=True))
        find, changed = self._placed.get, self._changed  # an update may still name a request that was cancelled
        for id, scores in update.prompt_scores:
            if request := find(id):
                request.prompt_scores += scores
        for started in update.started:
            if request := find(started.id):
                _start(request, started, now_sec)
        for index in sorted(update.scores):
            if request := find(update.ids[index]):
                request.scores.append(update.scores[index])
        for id, token in zip(update.ids, update.tokens, strict=True):
            if request := find(id):
                request.tokens.append(token)
                if request.incremental:
                    changed[request] = None
        for finished in update.finished:
            if request := find(finished.id):
                self._finish(request, finished)

    def _place(self, request: R, now_sec: float) -> None:
        submit = _remainder(request, self._attempts)
        route = self.router.route(submit, request.conversation)
        if route is None:
            self._deadlines.setdefault(request, now_sec + self._patience_sec)
            return
        self._deadlines.pop(request, None)
        self._attempts += 1
        submit.fetch = route.fetch
        request.attempt, request.route, request.worker, request.placed_sec = submit.id, route, route.worker.id, now_sec
        if request.started_sec is None:
            request.prompt_scores.clear()  # the new worker sends them from the start
        self._placed[submit.id] = request
        self._commands[request.worker].append(submit)

    def _detach(self, request: R) -> None:
        self._deadlines.pop(request, None)
        self._paused.pop(request, None)
        if request.route:
            request.route.finish()
            request.route = None
            del self._placed[request.attempt]

    def _finish(self, request: R, finished: Finished) -> None:
        self._detach(request)
        request.finished = finished
        self._changed[request] = None

    def _fail(self, request: R, reason: str) -> None:
        self._finish(request, Finished(request.attempt, "error", reason))


def _remainder(request: Request, attempt: int) -> Submit:
    """What is left to do. Sampling is a function of the seed and the tokens so far, so the output does not change."""
    submit = request.submit
    if request.started_sec is None:
        return structs.replace(submit, id=attempt)
    sampling = structs.replace(submit.sampling, prompt_logprobs=None)
    return structs.replace(submit, id=attempt, tokens=submit.tokens + request.tokens, sampling=sampling)


def _start(request: Request, started: Started, now_sec: float) -> None:
    assert request.route
    request.route.start()
    if request.started_sec is None:  # only the attempt that gave the first token says how the prompt went
        lost_ms = 1000 * (request.placed_sec - request.arrived_sec)
        # After a move, what is cached may be the earlier attempt's own work.
        cached_tokens = 0 if request.moves else started.cached_tokens
        request.started = structs.replace(started, queue_ms=started.queue_ms + lost_ms, cached_tokens=cached_tokens)
        request.started_sec = now_sec
