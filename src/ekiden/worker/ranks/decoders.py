"""The decoder, cut into parts between which the ranks of a stage exchange their rows."""

from ekiden.worker.kernels.ops import Backend, Cache
from ekiden.worker.model.decoder import Decoder, Layer, Weights, mlp


class HeadSplitDecoder[Matrix](Decoder[Matrix]):
    """Every part but the last leaves in `delta` this rank's term of a sum."""

    def _branch_ended(self) -> None:
        self.ops.cut()


class SequenceSplitDecoder[Matrix](Decoder[Matrix]):
    """It runs this rank's sequences up to each MLP. That runs on all ranks' rows, as a part of a second back end."""

    def __init__(self, ops: Backend[Matrix], weights: Weights[Matrix]) -> None:
        super().__init__(ops, weights)
        self.shared_ops = ops.beside(ops.setup)
        self.all_hidden, self.all_delta = (self.shared_ops.buffer(ops.setup.spec.hidden_size) for _ in range(2))

    def record(self, cache: Cache) -> None:
        super().record(cache)
        self.shared_ops.record(self._mlps, cache, self.weights.head)

    def _mlp(self, layer: Layer[Matrix]) -> None:
        self.ops.cut()

    def _mlps(self) -> None:
        for index, layer in enumerate(self.weights.layers):
            if index:
                self.shared_ops.cut()
            mlp(self.shared_ops, layer, self.all_hidden, self._gated, self.all_delta)
