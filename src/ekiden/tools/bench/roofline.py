"""The least time that a device needs for a workload, from the bytes read and the operations done.

Requests run in waves of `concurrency`: one step for the prompts, then one for each further token. In a step the matmuls
and then attention each take as long as their reads or their arithmetic, whichever is slower. A shared prefix is
computed once and read once a step. Norms, scales, sampling, writes and the host cost nothing.

Tokens are taken to choose experts evenly and independently, and 8-bit products to be as many times faster than the
dtype's as they are narrower.
"""

import math
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.core.layout import Window
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.model import Linear
from ekiden.tools.bench.workload import Workload

BYTES_PER_ELEMENT = {"bfloat16": 2, "float16": 2, "float32": 4}


class Ceilings(Struct, frozen=True):
    read_gb_per_s: float
    matmul_gflop_per_s: float

    def __post_init__(self) -> None:
        if not (0 < self.read_gb_per_s < math.inf and 0 < self.matmul_gflop_per_s < math.inf):
            raise EkidenError("both ceilings must be finite and above 0")

    def __str__(self) -> str:
        return f"{self.read_gb_per_s:,.0f} GB/s, {self.matmul_gflop_per_s:,.0f} GFLOP/s"


def measure_ceilings(device: str, dtype: str, cpu_threads: int) -> Ceilings:
    """Takes a few seconds, and needs the device idle and some of its memory free."""
    command = [sys.executable, "-m", "ekiden.worker.ceilings", device, dtype, str(cpu_threads)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise EkidenError(f"could not measure the ceilings of {device}: {reason}")
    return msgspec.json.decode(result.stdout, type=Ceilings)


class Demand:
    """What a model's steps ask of any device: bytes read, and multiplications at the dtype's rate."""

    def __init__(self, spec: ModelSpec, dtype: str) -> None:
        if dtype not in BYTES_PER_ELEMENT:
            raise EkidenError(f"no limit is known for the dtype {dtype!r}")
        element_bytes = BYTES_PER_ELEMENT[dtype]
        # Both in one layer.
        self.key_bytes = 2 * spec.kv_heads * spec.head_dim * (1 if spec.fp8_cache else element_bytes)
        self.pair_multiplies = 2 * spec.heads * spec.head_dim
        self._windows = Counter(spec.windows).items()

        def elements(linear: Linear) -> float:
            """As wide as the dtype."""
            return linear.elements / (element_bytes if spec.is_quantized(linear) else 1)

        self._head = elements(spec.head) * element_bytes, elements(spec.head)
        self._weight_bytes: defaultdict[float, float] = defaultdict(float)  # by the share of them that one row uses
        self._row_multiplies = 0.0
        for linear in spec.layer_linears:
            used = spec.experts.active / linear.experts if spec.experts and linear.experts else 1
            self._weight_bytes[used] += elements(linear) * element_bytes
            self._row_multiplies += used * elements(linear)

    def matmuls(self, rows: int, sampled: int) -> tuple[float, float]:
        """`sampled` of the `rows` go through the head."""
        head_bytes, head_multiplies = self._head if sampled else (0, 0)
        read = sum((1 - (1 - used) ** rows) * size for used, size in self._weight_bytes.items())
        return read + head_bytes, rows * self._row_multiplies + sampled * head_multiplies

    def keys(self, lengths: Sequence[int]) -> int:
        """That the last queries of histories of these lengths see, in all layers together."""
        return sum(
            layers * sum([min(length, window) for length in lengths] if window else lengths)
            for window, layers in self._windows
        )

    def pairs(self, before: int, tokens: int) -> float:
        """The keys that `tokens` queries see in all layers together, when `before` others precede them."""

        def up_to(length: int, window: Window) -> float:
            growing = min(window or length, length)
            return growing * (growing + 1) / 2 + (length - growing) * growing

        return sum(layers * (up_to(before + tokens, one) - up_to(before, one)) for one, layers in self._windows)


class Roofline:
    def __init__(self, spec: ModelSpec, dtype: str, ceilings: Ceilings) -> None:
        """`spec` has the options applied, and is as the device holds it."""
        self.spec, self.ceilings, self._demand = spec, ceilings, Demand(spec, dtype)

    def run_seconds(self, workload: Workload) -> float:
        full_waves, rest = divmod(workload.requests, workload.streams)
        seconds = full_waves * self._wave_seconds(workload, workload.streams)
        if rest:
            seconds += self._wave_seconds(workload, rest)
        if length := workload.prefix_len:
            prefixes = min(workload.prefixes, workload.requests)
            pairs = prefixes * self._demand.pairs(0, length)
            seconds += self._step_seconds(prefixes * length, sampled=0, keys=0, pairs=pairs)
        return seconds

    def decode_step_seconds(self, workload: Workload, streams: int) -> float:
        """The mean over a wave: the steps after the first see from 1 to `output_len - 1` output tokens."""
        steps = max(workload.output_len - 1, 1)
        seen, own = (self._demand.pairs(before, steps) / steps for before in (workload.prompt_len, workload.input_len))
        keys = streams * own + min(workload.prefixes, streams) * (seen - own)
        return self._step_seconds(streams, streams, keys, pairs=streams * seen)

    def _wave_seconds(self, workload: Workload, streams: int) -> float:
        prefill = self._step_seconds(
            rows=streams * workload.input_len,
            sampled=streams,
            keys=min(workload.prefixes, streams) * (self._demand.keys([workload.prefix_len + 1]) - self.spec.layers),
            pairs=streams * self._demand.pairs(workload.prefix_len, workload.input_len),
        )
        return prefill + (workload.output_len - 1) * self.decode_step_seconds(workload, streams)

    def _step_seconds(self, rows: int, sampled: int, keys: float, pairs: float) -> float:
        """Over all layers, attention reads `keys` and joins `pairs`."""
        demand = self._demand
        attention = self._seconds(keys * demand.key_bytes, pairs * demand.pair_multiplies)
        return self._seconds(*demand.matmuls(rows, sampled)) + attention

    def _seconds(self, bytes_read: float, multiplies: float) -> float:
        return max(bytes_read / self.ceilings.read_gb_per_s, 2 * multiplies / self.ceilings.matmul_gflop_per_s) / 1e9
