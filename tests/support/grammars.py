"""What tests of grammars need: a checkpoint with a tokenizer, and a driver that compiles as the server does."""

import json
import random
from functools import cache, cached_property

from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ekiden.core.errors import RequestError
from ekiden.worker.grammars.vocabulary import Compiled, Vocabulary
from ekiden.worker.runner.grammar import guide
from tests.support.checkpoints import save_random_model
from tests.support.driver import Driver, Output

SPECIAL = ["<pad>", "<s>", "</s>", "<|end|>"]
EOS, END = 2, 3


def save_model_with_tokenizer(folder, tokens=900, family="Llama", **changes):
    """Its byte-level tokenizer has tokens that span JSON's punctuation, as real ones do."""
    rng = random.Random(0)

    def word():
        return "".join(rng.choices("aeinorstlé", k=rng.randint(1, 4)))

    values = [[word(), rng.randrange(999), {word(): word()}, [True, False, None]] for _ in range(1500)]
    texts = [json.dumps({word(): rng.choice(value), word(): word()}, ensure_ascii=False) for value in values]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=tokens, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    save_random_model(folder, family, **changes)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def from_schema(schema):
    return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})


class GrammarDriver(Driver):
    def __init__(self, worker, launch):
        super().__init__(worker)
        self.launch = launch
        self.compile = cache(lambda grammar: Compiled(self.vocabulary, grammar))

    @cached_property
    def vocabulary(self):
        return Vocabulary(self.launch)

    @cached_property
    def tokenizer(self):
        return Tokenizer.from_file(self.launch.tokenizer_file)

    def submit(self, submit):
        try:
            grammar = submit.sampling.grammar
            return super().submit(submit if grammar is None else guide(submit, self.compile(grammar)))
        except RequestError as error:
            self.outputs[id_ := next(self._ids)] = Output(reason="invalid", message=str(error))
            return id_

    def text(self, output):
        return self.tokenizer.decode(output.tokens)
