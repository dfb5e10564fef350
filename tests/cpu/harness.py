"""A decoder with random weights on one back end, fed with token lists."""

import numpy as np
import torch
from msgspec.structs import replace

from ekiden.core.spec import parse_spec
from ekiden.worker.kernels import open_backend
from ekiden.worker.kernels.ops import Batch, Cache, Setup
from ekiden.worker.model.checkpoint import RandomWeights
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.weights import load_weights

# Sizes that fill no vector, strip or tile evenly, with every bias and the query and key norms.
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 1003,
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "attention_bias": True,
}
CPU = torch.device("cpu")


class Model:
    """`changes` are fields of the spec, and `cached` of every layer's `CachedLayer`."""

    def __init__(
        self, backend, dtype, threads=2, block=32, config=CONFIG, slots=4, positions=512, cached=None, **changes
    ):
        """`backend` is a name, or a model to run beside."""
        spec = replace(parse_spec(config), **changes)
        setup = Setup(spec, dtype, CPU, threads, block, slots * positions, slots, positions, spec.fp8_cache)
        self.ops = open_backend(backend, setup) if isinstance(backend, str) else backend.ops.beside(setup)
        self.decoder = Decoder(self.ops, load_weights(RandomWeights(dtype, CPU), self.ops, lambda *_: None))
        for layer in self.decoder.weights.layers:
            layer.cached = layer.cached._replace(**cached or {})
        groups, (layers, *rest) = len(setup.layout.windows), setup.page_shape
        pages = groups * slots * positions // block
        # With a gap after each page.
        arena = torch.full((pages, layers + 1, *rest), torch.nan, dtype=setup.cache_dtype)[:, :layers]
        table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).int().view(groups, slots, -1)
        self.cache = Cache(arena, table, torch.zeros(slots, dtype=torch.int32))
        self.ops.record(self.decoder.forward, self.cache, self.decoder.weights.head)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ops.close()

    def run(self, prompts, chunk):
        """The hidden states of all tokens and the logits of each prompt's last, `chunk` tokens of each at a time."""
        hidden, logits = [[] for _ in prompts], [None] * len(prompts)
        for start in range(0, max(map(len, prompts)), chunk):
            pieces = [(slot, start, prompt[start : start + chunk]) for slot, prompt in enumerate(prompts)]
            pieces = [piece for piece in pieces if piece[2]]
            batch = make_batch(pieces)
            self._replay_without_old_pages(batch, start)
            last = self.ops.logits(self.decoder.hidden, batch.starts[1:] - 1)
            for index, (slot, _, _) in enumerate(pieces):
                hidden[slot].append(self.decoder.hidden[batch.starts[index] : batch.starts[index + 1]].clone())
                logits[slot] = last[index].clone()
        return torch.cat([part for parts in hidden for part in parts]), torch.stack(logits)

    def _replay_without_old_pages(self, batch, start):
        """Blocks wholly before a window get NaN for contents and, meanwhile, an entry that leads nowhere."""
        (arena, table, _), setup = self.cache, self.ops.setup
        entries = table.clone()
        for group, window in enumerate(setup.layout.windows):
            if window and start >= window:
                old = table[group, :, : (start + 1 - window) // setup.tokens_per_block]
                arena.view(torch.uint8)[old] = 0xFF
                old.fill_(2**30)
        self.ops.replay(batch)
        table.copy_(entries)


def make_batch(pieces):
    """From (slot, first position, tokens) for each sequence."""
    rows = [(token, start + index, slot) for slot, start, tokens in pieces for index, token in enumerate(tokens)]
    starts = np.cumsum([0, *(len(tokens) for _, _, tokens in pieces)], dtype=np.int32)
    return Batch(*np.array(rows, np.int32).T, starts)


def random_prompts(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(CONFIG["vocab_size"], size=length).tolist() for length in lengths]
