"""What one process of a worker holds: its share of the model, and of every page."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct, structs

from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading, Share
from ekiden.core.ranks.split import Split, shard_of
from ekiden.core.spec import apply_options
from ekiden.core.speculation import draft_length
from ekiden.worker import machine
from ekiden.worker.drafter import load_drafter
from ekiden.worker.loading import choose_setup, load_share
from ekiden.worker.memory.arena import allocate_arena
from ekiden.worker.memory.copier import Copier
from ekiden.worker.memory.exporter import Exporter
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.fingerprint import Sums
from ekiden.worker.ranks.collectives import Collectives
from ekiden.worker.ranks.decoders import HeadSplitDecoder, SequenceSplitDecoder
from ekiden.worker.ranks.orders import Line
from ekiden.worker.ranks.reading import RankReader
from ekiden.worker.ranks.runner import RankRunner
from ekiden.worker.runner.runner import Runner


class Facts(Struct):
    """What rank 0 must know of each rank."""

    pages: int
    sums: Sums
    unused: set[str]  # stored tensors that it did not read
    source: bytes = b""


class Rank:
    def __init__(self, launch: Launch, report: Callable[[Loading], None], lines: list[Line]) -> None:
        options = launch.options
        self.spec, self.split = apply_options(launch.spec, options), Split.of(options)
        ranks, (index, count) = self.split.ranks, structs.astuple(launch.share)
        # To the machine, ranks are so many more workers.
        launch = structs.replace(launch, share=Share(index * ranks + launch.rank, count * ranks))
        shards = [shard_of(self.spec, self.split, rank) for rank in range(ranks)]
        self.setup = setup = choose_setup(launch, self.spec, shards[launch.rank])
        self.kernels = setup.device.type if options.kernels == "auto" else options.kernels
        group = _meet(launch, self.split, setup.device) if ranks > 1 else None
        try:
            ops, weights, source = load_share(launch, setup, self.spec, shards[launch.rank], self.kernels, report)
            decoder = _decoder_class(self.split)(ops, weights)
            drafter, self.drafter_name = load_drafter(launch, launch.drafter, decoder) if launch.drafter else (None, "")
            report(Loading("kernels", 0, 1))
            free_bytes, extra_bytes = (
                machine.share_of_memory(setup.device, launch),
                drafter.page_bytes if drafter else 0,
            )
            arena = allocate_arena(setup, options.kv_cache_config, free_bytes, launch.peering is not None, extra_bytes)
            self.runner = (
                RankRunner(decoder, arena.tensor, self.split, group, [shard.vocab for shard in shards], lines)
                if group
                else Runner(decoder, arena.tensor, drafter, draft_length(options.speculative_config))
            )
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"too little memory on {setup.device}; try a lower max_num_tokens or free_gpu_memory_fraction: {error}"
            ) from None
        own = Facts(arena.pages, source.sums, set(source.left()))
        self.reader: RankReader | None = None
        if peering := launch.peering:
            transport, name = options.cache_transceiver_config.backend, f"arena{launch.rank or ''}"
            guarded = peering.key is not None
            self.exporter = Exporter(arena, _folder(launch), peering.host, guarded, name=name, backend=transport)
            own.source = self.exporter.source
            slab_bytes = setup.page_shape[-1] * setup.cache_dtype.itemsize
            self.reader = RankReader(Copier(arena, transport), self.spec, self.split, launch.rank, slab_bytes)
        self.facts = [own]  # on rank 0, those of every rank
        if group and launch.rank:
            group.tell(msgspec.msgpack.encode(own))
        elif group:
            self.facts += [msgspec.msgpack.decode(group.facts_of(rank), type=Facts) for rank in range(1, ranks)]


def _decoder_class(split: Split) -> type[Decoder[Any]]:
    return SequenceSplitDecoder if split.by_sequence else HeadSplitDecoder if split.width > 1 else Decoder


def _meet(launch: Launch, split: Split, device: torch.device) -> Collectives:
    any_gpu = launch.options.device in ("auto", "cuda") and launch.options.kernels != "cpu"
    own_gpu = any_gpu and torch.cuda.device_count() >= split.ranks
    return Collectives(split, launch.rank, _folder(launch), device, own_gpu)


def _folder(launch: Launch) -> Path:
    return Path(launch.socket_path).parent
