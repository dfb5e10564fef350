"""A decoder with random weights on one back end, fed with token lists."""

import numpy as np
import torch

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
    def __init__(self, backend, dtype, threads=2, block=32, config=CONFIG, slots=4, positions=512):
        spec = parse_spec(config)
        self.ops = open_backend(backend, Setup(spec, dtype, CPU, threads, block, slots * positions, slots, positions))
        self.decoder = Decoder(self.ops, load_weights(RandomWeights(dtype, CPU), self.ops, lambda *_: None))
        setup, groups = self.ops.setup, len(self.ops.setup.layout.windows)
        pages = groups * slots * positions // block
        arena = torch.full((pages, *setup.page_shape), torch.nan, dtype=setup.cache_dtype)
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
            self.ops.replay(batch)
            last = self.ops.logits(self.decoder.hidden, batch.starts[1:] - 1)
            for index, (slot, _, _) in enumerate(pieces):
                hidden[slot].append(self.decoder.hidden[batch.starts[index] : batch.starts[index + 1]].clone())
                logits[slot] = last[index].clone()
        return torch.cat([part for parts in hidden for part in parts]), torch.stack(logits)


def make_batch(pieces):
    """From (slot, first position, tokens) for each sequence."""
    rows = [(token, start + index, slot) for slot, start, tokens in pieces for index, token in enumerate(tokens)]
    starts = np.cumsum([0, *(len(tokens) for _, _, tokens in pieces)], dtype=np.int32)
    return Batch(*np.array(rows, np.int32).T, starts)


def random_prompts(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(CONFIG["vocab_size"], size=length).tolist() for length in lengths]
