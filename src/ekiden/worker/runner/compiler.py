"""From a request that names a grammar to one that carries it, compiled."""

from llguidance import LLMatcher, LLParserLimits
from msgspec import structs

from ekiden.core.errors import RequestError
from ekiden.core.messages import Launch, Submit
from ekiden.worker.runner.grammar import Grammar, Guided, explain
from ekiden.worker.runner.vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)


class Compiler:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._vocabulary: Vocabulary | None = None

    def prepare(self, request: Submit) -> Submit:
        """This may take long, and raises `RequestError` for a grammar that cannot be used."""
        launch, sampling = self._launch, request.sampling
        assert sampling.grammar is not None
        if launch.tokenizer_file is None:
            raise RequestError("a grammar needs a tokenizer, and this model has none")
        self._vocabulary = self._vocabulary or Vocabulary(launch.tokenizer_file, launch.folder, launch.spec.vocab_size)
        matcher = LLMatcher(self._vocabulary.tokenizer, sampling.grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise RequestError(f"the grammar cannot be compiled: {explain(matcher)}")
        state = Grammar(matcher, self._vocabulary, request)
        # The grammar takes over `min_tokens`, as only it knows when nothing but a stop token is left.
        changes = {"min_tokens": 0, "stop_token_ids": tuple({*sampling.stop_token_ids, *state.last_resorts})}
        return structs.replace(request, sampling=Guided(**structs.asdict(sampling) | changes, state=state))
