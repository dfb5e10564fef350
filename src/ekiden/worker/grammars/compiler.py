"""Compiles grammars in threads, and keeps the latest. Nothing is loaded or started until the first one comes.

A thread can be neither stopped nor saved from a stack overflow, so the front has tried each grammar in a process.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from threading import Lock

from ekiden.core.errors import RequestError
from ekiden.core.messages import Launch
from ekiden.worker.grammars.vocabulary import MASK_THREADS, Compiled, Vocabulary

MAX_GRAMMAR_CHARS = 2**21
MAX_CACHED = 64


class Compiler:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._threads = ThreadPoolExecutor(2, "ekiden-grammar")  # so that one slow grammar holds up no other
        self._cache: dict[tuple[str, str, int], Future[Compiled]] = {}  # least recently used first
        # Requests with one grammar are spread over several lexers, or their masks could not be computed at once.
        self._lanes = cycle(range(MASK_THREADS))
        self._loading = Lock()
        self._vocabulary: Vocabulary | str | None = None  # or why there is none

    def compile(self, grammar: str, cache_salt: str) -> Future[Compiled]:
        """Repeats may share a future. It fails with `RequestError` if the grammar is at fault."""
        if len(grammar) > MAX_GRAMMAR_CHARS:
            refused: Future[Compiled] = Future()
            refused.set_exception(RequestError(f"a grammar can have at most {MAX_GRAMMAR_CHARS:,} characters"))
            return refused
        key = grammar, cache_salt, next(self._lanes)
        future = self._cache.pop(key, None)
        if future is None or _is_stale(future):
            future = self._threads.submit(lambda: Compiled(self._load(), grammar))
        self._cache[key] = future
        if len(self._cache) > MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        return future

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _load(self) -> Vocabulary:
        """llguidance holds the GIL while it loads a tokenizer, so even a failure is remembered."""
        with self._loading:
            if self._vocabulary is None:
                try:
                    self._vocabulary = Vocabulary(self._launch)
                except (OSError, ValueError) as error:
                    self._vocabulary = f"this model's tokenizer cannot be used with a grammar: {error}"
        if isinstance(self._vocabulary, str):
            raise RequestError(self._vocabulary)
        return self._vocabulary


def _is_stale(future: Future[Compiled]) -> bool:
    return future.cancelled() or (future.done() and not future.exception() and future.result().is_worn)
