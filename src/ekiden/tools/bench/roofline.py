"""The least time that a device needs for a workload, from the bytes read and the operations done.

Requests run in waves of `concurrency`: one step for the prompts, then one for each further token. In a step the matmuls
and then attention each take as long as their reads or their arithmetic, whichever is slower. A shared prefix is
computed once and read once a step. Norms, sampling, writes and the host cost nothing.
"""

import math
import subprocess
import sys

import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.core.spec import ModelSpec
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


class Roofline(Struct, frozen=True):
    spec: ModelSpec
    dtype: str
    ceilings: Ceilings

    def __post_init__(self) -> None:
        if self.dtype not in BYTES_PER_ELEMENT:
            raise EkidenError(f"no limit is known for the dtype {self.dtype!r}")

    def run_seconds(self, workload: Workload) -> float:
        full_waves, rest = divmod(workload.requests, workload.streams)
        seconds = full_waves * self._wave_seconds(workload, workload.streams)
        if rest:
            seconds += self._wave_seconds(workload, rest)
        if workload.prefix_len:
            tokens = min(workload.prefixes, workload.requests) * workload.prefix_len
            seconds += self._step_seconds(tokens, sampled=0, kv_tokens=0, pairs=tokens * (workload.prefix_len + 1) / 2)
        return seconds

    def decode_step_seconds(self, workload: Workload, streams: int) -> float:
        """The mean over a wave: the steps after the first see from 1 to `output_len - 1` output tokens."""
        own = workload.input_len + workload.output_len / 2
        kv_tokens = streams * own + min(workload.prefixes, streams) * workload.prefix_len
        return self._step_seconds(streams, streams, kv_tokens, pairs=streams * (workload.prefix_len + own))

    def _wave_seconds(self, workload: Workload, streams: int) -> float:
        rows = streams * workload.input_len
        prefill = self._step_seconds(
            rows,
            sampled=streams,
            kv_tokens=min(workload.prefixes, streams) * workload.prefix_len,
            pairs=rows * (workload.prefix_len + (workload.input_len + 1) / 2),
        )
        return prefill + (workload.output_len - 1) * self.decode_step_seconds(workload, streams)

    def _step_seconds(self, rows: int, sampled: int, kv_tokens: float, pairs: float) -> float:
        """`sampled` of the `rows` go through the head. Attention reads `kv_tokens` and joins `pairs` of positions."""
        spec = self.spec
        weights = spec.layer_weights + (spec.head_weights if sampled else 0)
        matmuls = self._seconds(weights, multiplies=rows * spec.layer_weights + sampled * spec.head_weights)
        per_pair = spec.layers * 2 * spec.heads * spec.head_dim
        return matmuls + self._seconds(kv_tokens * spec.kv_elements_per_token, multiplies=pairs * per_pair)

    def _seconds(self, elements_read: float, multiplies: float) -> float:
        reading_ns = elements_read * BYTES_PER_ELEMENT[self.dtype] / self.ceilings.read_gb_per_s
        return max(reading_ns, 2 * multiplies / self.ceilings.matmul_gflop_per_s) / 1e9
