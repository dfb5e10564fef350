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
from ekiden.worker.memory.arena import SharedArena, allocate_arena, share_arena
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
        self.spec, self.split = apply_options(launch.spec, launch.options), Split.of(launch.options)
        ranks, (index, count) = self.split.ranks, structs.astuple(launch.share)
        # To the machine, ranks are so many more workers.
        launch = structs.replace(launch, share=Share(index * ranks + launch.rank, count * ranks))
        shards = [shard_of(self.spec, self.split, rank) for rank in range(ranks)]
        self.setup = setup = choose_setup(launch, self.spec, shards[launch.rank])
        self.kernels = setup.device.type if launch.options.kernels == "auto" else launch.options.kernels
        self.shared_arena: SharedArena | None = None
        folder = Path(launch.socket_path).parent
        group = (
            Collectives(self.split, launch.rank, folder, setup.device, _own_gpus(launch, ranks)) if ranks > 1 else None
        )
        try:
            ops, weights, source = load_share(launch, setup, self.spec, shards[launch.rank], self.kernels, report)
            decoder = _decoder_class(self.split)(ops, weights)
            drafter, self.drafter_name = load_drafter(launch, launch.drafter, decoder) if launch.drafter else (None, "")
            report(Loading("kernels", 0, 1))
            pool = self._allocate(launch, drafter.page_bytes if drafter else 0)
            self.runner = (
                RankRunner(decoder, pool, self.split, group, [shard.vocab for shard in shards], lines)
                if group
                else Runner(decoder, pool, drafter, draft_length(launch.options.speculative_config))
            )
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"too little memory on {setup.device}; try a lower max_num_tokens or free_gpu_memory_fraction: {error}"
            ) from None
        self.facts = [Facts(len(pool), source.sums, set(source.left()))]
        self.reader: RankReader | None = None
        if launch.peering and self.shared_arena:
            self.exporter = self._export(launch, self.shared_arena, folder)
            self.facts[0].source = self.exporter.source
            transport = launch.options.cache_transceiver_config.backend
            copier = Copier(self.shared_arena, transport == "TCP", transport)
            slab_bytes = setup.page_shape[-1] * setup.cache_dtype.itemsize
            self.reader = RankReader(copier, self.spec, self.split, launch.rank, slab_bytes)
        if group and launch.rank:
            group.tell(msgspec.msgpack.encode(self.facts[0]))
        elif group:
            self.facts += [msgspec.msgpack.decode(group.facts_of(rank), type=Facts) for rank in range(1, ranks)]

    def _allocate(self, launch: Launch, extra_bytes: int) -> torch.Tensor:
        config, free_bytes = launch.options.kv_cache_config, machine.share_of_memory(self.setup.device, launch)
        if launch.peering is None:
            return allocate_arena(self.setup, config, free_bytes, extra_bytes)
        self.shared_arena = share_arena(self.setup, config, free_bytes, extra_bytes)
        return self.shared_arena.tensor

    def _export(self, launch: Launch, arena: SharedArena, folder: Path) -> Exporter:
        assert launch.peering
        host, guarded, name = launch.peering.host, launch.peering.key is not None, f"arena{launch.rank or ''}"
        return Exporter(
            arena, folder, host, guarded, name=name, backend=launch.options.cache_transceiver_config.backend
        )


def _decoder_class(split: Split) -> type[Decoder[Any]]:
    return SequenceSplitDecoder if split.by_sequence else HeadSplitDecoder if split.width > 1 else Decoder


def _own_gpus(launch: Launch, ranks: int) -> bool:
    options = launch.options
    return options.device in ("auto", "cuda") and options.kernels != "cpu" and torch.cuda.device_count() >= ranks
