"""From a launch to the model that drafts for its decoder."""

from collections.abc import Set
from pathlib import Path

from msgspec import structs
from torch import Tensor
from torch.nn import functional

from ekiden.core.errors import StartupError
from ekiden.core.layout import arrange_pages
from ekiden.core.messages import Launch
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.drafter import DrafterSpec
from ekiden.core.spec.families import FAMILIES
from ekiden.core.speculation import draft_length
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.loading import open_source
from ekiden.worker.model.checkpoint import Cut, Source
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.eagle import EAGLE_FAMILY, load_eagle_head
from ekiden.worker.model.fingerprint import fingerprint
from ekiden.worker.model.weights import EMBEDDING, HEAD, load_weights, refuse_unused
from ekiden.worker.runner.drafter import Drafter, EagleDrafter


def load_drafter(launch: Launch, drafter: DrafterSpec, target: Decoder[object]) -> tuple[Drafter, str]:
    """Also returns a fingerprint of its weights."""
    config = launch.options.speculative_config
    setup = _setup(drafter, target.ops.setup, draft_length(config))
    family = EAGLE_FAMILY if drafter.taps else FAMILIES[drafter.spec.architecture]
    weight_bytes = setup.spec.held_on(setup.device.type).total_bytes(setup.dtype.itemsize)
    try:
        source = open_source(launch, Path(drafter.folder), family, setup, weight_bytes)
        ops = target.ops.beside(setup)
        if drafter.taps:
            head = load_eagle_head(source, ops, target, drafter.taps)
            return EagleDrafter(head, target), f"{fingerprint([source.sums])} {drafter.taps}"
        weights = load_weights(_Resized(source, drafter.spec), ops, lambda *_: None)
        refuse_unused(drafter.spec, source.left())
        return Drafter(Decoder(ops, weights), target), fingerprint([source.sums])
    except StartupError as error:
        raise StartupError(f"speculative_model {config.speculative_model!r}: {error}") from None


def _setup(drafter: DrafterSpec, target: Setup, most_drafts: int) -> Setup:
    # Its entries lie in the pages of the target's first group, and last only as long as those.
    widest = target.layout.windows[0]
    windows = tuple(min(filter(None, (window, widest)), default=None) for window in drafter.spec.windows)
    spec = structs.replace(drafter.spec, windows=windows, fp8_cache=False)
    if not drafter.taps:
        spec = structs.replace(spec, vocab_size=target.spec.vocab_size)
    # A step also takes in the drafts that were accepted before.
    rows = target.max_rows + min(target.max_sequences, target.max_rows) * most_drafts
    return target._replace(
        spec=spec, max_rows=rows, fp8_cache=False, experts_here=None, given_layout=arrange_pages(windows).on_one_page()
    )


class _Resized:
    """A checkpoint with its vocabulary cut or padded to the size that is asked for."""

    def __init__(self, source: Source, stored: ModelSpec) -> None:
        self._source, self._shape, self.is_random = source, (stored.vocab_size, stored.hidden_size), source.is_random
        self.take_scale, self.take_integers = source.take_scale, source.take_integers

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Tensor:
        if name not in (EMBEDDING, HEAD) or shape == self._shape:
            return self._source.take(name, shape, cut)
        return functional.pad(self._source.take(name, self._shape), (0, 0, 0, shape[0] - self._shape[0]))

    def left(self) -> Set[str]:
        return self._source.left()
