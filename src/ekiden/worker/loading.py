"""From a launch to a decoder on its device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading
from ekiden.core.ranks.split import Shard, Split
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.families import FAMILIES, Family
from ekiden.worker import machine
from ekiden.worker.kernels import open_backend
from ekiden.worker.kernels.ops import Backend, Setup
from ekiden.worker.model.checkpoint import Checkpoint, RandomWeights
from ekiden.worker.model.decoder import Weights
from ekiden.worker.model.fingerprint import Fingerprinted
from ekiden.worker.model.weights import load_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_setup(launch: Launch, spec: ModelSpec, shard: Shard) -> Setup:
    """`spec` is the whole model, with the options applied."""
    options = launch.options
    if spec.dtype not in DTYPES:
        raise StartupError(
            f"the checkpoint's dtype {spec.dtype!r} is not supported; set dtype to {' or '.join(DTYPES)}"
        )
    if options.kernels == "cpu" and options.device.startswith("cuda"):
        raise StartupError(f"the cpu kernels cannot run on {options.device}")
    device = machine.choose_device("cpu" if options.kernels == "cpu" else options.device, launch.share)
    if options.quantization == "int8" and (device.type == "cuda" or options.kernels == "cuda"):
        raise StartupError("quantization 'int8' is for CPUs; on a GPU use 'fp8'")
    return Setup(
        spec=shard.narrow(spec),
        dtype=DTYPES[spec.dtype],
        device=device,
        threads=options.cpu_threads or machine.share_of_cores(launch.share),
        tokens_per_block=options.kv_cache_config.tokens_per_block,
        max_rows=options.step_tokens(on_cpu=device.type == "cpu"),
        max_sequences=options.max_batch_size,
        max_positions=spec.context_length,
        fp8_cache=spec.fp8_cache,
        experts_here=shard.experts,
        given_layout=shard.layout(spec),
    )


def load_share(
    launch: Launch, setup: Setup, spec: ModelSpec, shard: Shard, kernels: str, report: Callable[[Loading], None]
) -> tuple[Backend[Any], Weights[Any], Fingerprinted]:
    weight_bytes = spec.held_on(setup.device.type).total_bytes(setup.dtype.itemsize) // Split.of(launch.options).ranks
    source = open_source(launch, Path(launch.folder), FAMILIES[spec.architecture], setup, weight_bytes)
    # Torch's idle threads spin, and would take cores from the kernels and the front.
    torch.set_num_threads(setup.threads if kernels == "reference" else 1)
    ops = open_backend(kernels, setup)
    weights = load_weights(source, ops, lambda done, total: report(Loading("weights", done, total)), (spec, shard))
    return ops, weights, source


def open_source(launch: Launch, folder: Path, family: Family, setup: Setup, weight_bytes: int) -> Fingerprinted:
    """Only a worker whose pages can leave it takes the time for a true fingerprint."""
    device = setup.device
    if weight_bytes > (free := machine.free_bytes(device)):
        raise StartupError(
            f"too little memory: the weights take {weight_bytes / 2**30:.1f} GiB, and {device} has "
            f"{free / 2**30:.1f} GiB free"
        )
    dummy = launch.options.load_format == "dummy"
    source = RandomWeights(setup.dtype, device) if dummy else Checkpoint(folder, family, setup.dtype, device)
    return Fingerprinted(source, needed=bool(launch.peering or launch.options.kv_cache_config.disk_cache_size))
