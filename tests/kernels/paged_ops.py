"""Runs `rope_write` and `attention` alone, on pages that hold NaN wherever the contract lets them."""

import numpy as np
import torch
from msgspec.structs import replace

from ekiden.core.spec import parse_spec
from ekiden.worker.kernels.ops import Batch, Cache, CachedLayer, Setup
from ekiden.worker.kernels.reference.backend import ReferenceBackend
from ekiden.worker.model.rope import rotation_table
from tests.kernels.dense_ops import DEVICE, VOCAB, random


def paged_setup(dtype, heads, kv_heads, head_dim, windows, block, rows, sequences, positions, fp8_cache=False):
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 8}
    config |= {"num_hidden_layers": len(windows), "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    spec = replace(parse_spec(config | {"head_dim": head_dim}), windows=windows, attention_scale=1.3 / head_dim**0.5)
    return Setup(spec, dtype, DEVICE, 8, block, rows, sequences, positions, fp8_cache)


class Attention:
    """Every layer is given the same queries, keys and values. Page 0 stands for every page that is not held."""

    def __init__(self, kernels, setup):
        from ekiden.worker.kernels.cuda.backend import CudaBackend

        spec, layout = setup.spec, setup.layout
        self.setup, self.ops = setup, {"cuda": CudaBackend, "reference": ReferenceBackend}[kernels](setup)
        blocks = 4 * -(-setup.max_positions // (4 * setup.tokens_per_block))
        shape = len(layout.windows), setup.max_sequences, blocks
        self._pages = 1 + np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.int32)
        size = int(np.prod(setup.page_shape))
        spaced = torch.empty(1 + self._pages.size, size + 64, dtype=setup.cache_dtype, device=DEVICE)
        table = torch.zeros(shape, dtype=torch.int32, device=DEVICE)
        self.cache = Cache(spaced[:, :size].unflatten(1, setup.page_shape), table, table.new_zeros(1))
        self._qkvs = [self.ops.buffer(spec.qkv_size) for _ in layout.places]
        self._outs = [self.ops.buffer(spec.heads * spec.head_dim) for _ in layout.places]
        rotations = rotation_table(spec.ropes[0], spec.head_dim, setup.max_positions, DEVICE)

        def forward():
            for index, place in enumerate(layout.places):
                # Every second layer's keys saturate, and it hides position 0.
                layer = CachedLayer(*place, 0.005 if index % 2 else 0.3, 0.07 + index, first_key=index % 2)
                self.ops.rope_write(self._qkvs[index], rotations, None, layer)
                self.ops.attention(self._qkvs[index], layer, self._outs[index])

        self.ops.record(forward, self.cache, self.ops.pack(random(VOCAB, 64, seed=0, dtype=setup.dtype)))

    def run(self, sequences, steps, shared_blocks=0):
        """Each step is {slot: rows}. Returns each sequence's results, layers side by side.

        With `shared_blocks`, the other slots start past that many blocks of slot 0.
        """
        self.cache.arena.fill_(float("nan"))
        pages, block = self._pages.copy(), self.setup.tokens_per_block
        pages[:, :, :shared_blocks] = pages[:, :1, :shared_blocks]
        done, results = [0] + [shared_blocks * block] * (len(sequences) - 1), [[] for _ in sequences]
        for step in steps:
            counts = list(step.values())
            for slot in step:
                self._hold(pages, slot, done[slot])
            qkv = torch.cat([sequences[slot][done[slot] :][:count] for slot, count in step.items()])
            for buffer in self._qkvs:
                buffer[: len(qkv)] = qkv
            positions = np.concatenate([done[slot] + np.arange(count) for slot, count in step.items()])
            fields = positions * 0, positions, np.repeat(list(step), counts), np.cumsum([0, *counts])
            self.ops.replay(Batch(*(field.astype(np.int32) for field in fields)))
            outs = torch.cat([out[: len(qkv)] for out in self._outs], 1)
            for slot, rows in zip(step, outs.split(counts), strict=True):
                results[slot].append(rows)
                done[slot] += len(rows)
        return [torch.cat(rows) for rows in results]

    def _hold(self, pages, slot, position):
        for group, window in enumerate(self.setup.layout.windows):
            first = max(position + 1 - window, 0) // self.setup.tokens_per_block if window else 0
            blocks = np.arange(first, -(-self.setup.max_positions // self.setup.tokens_per_block), dtype=np.int32)
            self.ops.note_pages(blocks * 0 + group, blocks * 0 + slot, blocks, pages[group, slot, blocks])
            self.cache.page_table[group, slot] = torch.from_numpy(np.append([0] * first, pages[group, slot, first:]))
