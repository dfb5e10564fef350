"""A worker's decisions: commands and step results come in; plans and updates for the fronts go out."""

from array import array
from collections import defaultdict, deque
from itertools import chain, count
from typing import Literal, NamedTuple

from ekiden.core.config import Options
from ekiden.core.kv_cache import KvCache
from ekiden.core.messages import MAX_TOP_LOGPROBS, Finished, Started, Stats, Submit, Update
from ekiden.core.pages import root_digest
from ekiden.core.plan import Plan, StepResult
from ekiden.core.scheduler import Scheduler, Step
from ekiden.core.sequence import Sequence, State

NOT_FINITE_MESSAGE = "the model gave NaN or infinite logits for this request; with float16, try bfloat16 or float32"


class Limits(NamedTuple):
    vocab_size: int
    pages: int
    max_seq_len: int
    max_prompt_len: int


class Engine:
    def __init__(self, options: Options, limits: Limits) -> None:
        self._limits = limits
        self._stats = Stats()
        self.cache = KvCache(options.kv_cache_config, limits.pages)
        self._scheduler = Scheduler(options, self.cache, self._stats)
        self._sequences: dict[tuple[bytes, int], Sequence] = {}
        self._arrivals = count()
        self._in_flight: deque[Step] = deque()
        self._updates: defaultdict[bytes, Update] = defaultdict(lambda: Update(self._stats))

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._in_flight

    def stats(self) -> Stats:
        self._stats.running = len(self._scheduler.running)
        self._stats.waiting = len(self._sequences) - self._stats.running
        self._stats.pages_held = self.cache.pool.size - self.cache.pool.available
        return self._stats

    def take_updates(self) -> dict[bytes, Update]:
        """What has happened since the last call, by client."""
        self.stats()
        updates = dict(self._updates)
        self._updates.clear()
        return updates

    def submit(self, client: bytes, request: Submit, now_sec: float) -> None:
        if (client, request.id) in self._sequences:
            return
        if problem := self._find_problem(request):
            self._updates[client].finished.append(Finished(request.id, "invalid", problem))
            return
        self._sequences[client, request.id] = sequence = Sequence(
            client=client,
            id=request.id,
            tokens=array("i", request.tokens),
            prompt_len=request.prompt_len,
            max_len=min(request.prompt_len + request.sampling.max_tokens, self._limits.max_seq_len),
            sampling=request.sampling,
            order=(-request.priority, next(self._arrivals)),
            root=root_digest(request.cache_salt),
            arrived_sec=now_sec,
        )
        self._scheduler.add(sequence)

    def cancel(self, client: bytes, request_id: int) -> None:
        if sequence := self._sequences.pop((client, request_id), None):
            self._scheduler.end(sequence)

    def drop_client(self, client: bytes) -> None:
        for key in [key for key in self._sequences if key[0] == client]:
            self.cancel(*key)

    def schedule(self, now_sec: float) -> Plan | None:
        step = self._scheduler.schedule(now_sec)
        if step is None:
            return None
        self._stats.steps += 1
        self._stats.overlapped_steps += bool(self._in_flight)
        self._in_flight.append(step)
        return step.plan

    def commit(self, result: StepResult, now_sec: float) -> None:
        """Take in the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        block_size = self.cache.block_size
        for entry, (sequence, end, token) in enumerate(zip(step.sequences, step.plan.ends, result.tokens, strict=True)):
            start, sequence.computed = sequence.computed, end
            if start < sequence.prompt_len:
                self._stats.computed_tokens += min(end, sequence.prompt_len) - start
            if token < 0:
                self.cache.distrust(sequence)
            elif end // block_size > sequence.published:
                self.cache.publish(sequence)
            if sequence.state is not State.ENDED:
                self._deliver(sequence, entry, result, now_sec)
            if sequence.state is not State.RUNNING:
                self._scheduler.settle(sequence)

    def _deliver(self, sequence: Sequence, entry: int, result: StepResult, now_sec: float) -> None:
        update, token, tokens = self._updates[sequence.client], result.tokens[entry], sequence.tokens
        if token < 0:
            self._finish(sequence, "error", NOT_FINITE_MESSAGE)
            return
        if entry in result.prompt_scores:
            update.prompt_scores.append((sequence.id, result.prompt_scores[entry]))
        if sequence.computed < len(tokens):
            return
        if not sequence.started:
            sequence.started = True
            update.started.append(_started(sequence, now_sec))
        if len(tokens) < sequence.max_len:
            tokens.append(token)
            self._stats.generated_tokens += 1
            if sequence.sampling.logprobs is not None:
                update.scores[len(update.tokens)] = result.scores[entry]
            update.ids.append(sequence.id)
            update.tokens.append(token)
            if token in sequence.sampling.stop_token_ids:
                self._finish(sequence, "stop")
                return
        if len(tokens) >= sequence.max_len:
            self._finish(sequence, "length")

    def _finish(self, sequence: Sequence, reason: Literal["stop", "length", "error"], message: str = "") -> None:
        self._updates[sequence.client].finished.append(Finished(sequence.id, reason, message))
        self.cancel(sequence.client, sequence.id)

    def _find_problem(self, request: Submit) -> str | None:
        """The front words its users' errors. These checks keep a faulty front from stalling or corrupting a worker."""
        limits, sampling = self._limits, request.sampling
        if not 1 <= request.prompt_len <= min(len(request.tokens), limits.max_prompt_len):
            return f"a prompt must have from 1 to {limits.max_prompt_len} tokens, not {request.prompt_len}"
        if len(request.tokens) > limits.max_seq_len:
            return f"a sequence can have at most {limits.max_seq_len} tokens, not {len(request.tokens)}"
        ids = list(chain(request.tokens, sampling.stop_token_ids, (token for token, _ in sampling.logit_bias)))
        if min(ids) < 0 or max(ids) >= limits.vocab_size:
            return f"token ids must be from 0 to {limits.vocab_size - 1}"
        if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (sampling.logprobs, sampling.prompt_logprobs)):
            return f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}"
        if not (0 <= request.priority <= 1 and 0 <= sampling.seed < 2**64):
            return "the priority must be from 0 to 1, and the seed from 0 to 2**64 - 1"
        return None


def _started(sequence: Sequence, now_sec: float) -> Started:
    assert sequence.admitted_sec is not None
    queue_sec, prefill_sec = sequence.admitted_sec - sequence.arrived_sec, now_sec - sequence.admitted_sec
    return Started(sequence.id, sequence.cached_tokens, 1000 * queue_sec, 1000 * prefill_sec)
