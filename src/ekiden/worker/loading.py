"""From a launch to a decoder on its device."""

from collections.abc import Callable
from pathlib import Path

import torch

from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading
from ekiden.core.spec import ModelSpec, apply_options
from ekiden.core.spec.families import FAMILIES, Family
from ekiden.worker import machine
from ekiden.worker.kernels import open_backend
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.model.checkpoint import Checkpoint, Fingerprinted, RandomWeights
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.weights import load_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_setup(launch: Launch) -> Setup:
    spec, options = apply_options(launch.spec, launch.options), launch.options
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
        spec=spec,
        dtype=DTYPES[spec.dtype],
        device=device,
        threads=options.cpu_threads or machine.share_of_cores(launch.share),
        tokens_per_block=options.kv_cache_config.tokens_per_block,
        max_rows=options.step_tokens(on_cpu=device.type == "cpu"),
        max_sequences=options.max_batch_size,
        max_positions=spec.context_length,
        fp8_cache=spec.fp8_cache,
    )


def load_decoder(
    launch: Launch, setup: Setup, kernels: str, report: Callable[[Loading], None]
) -> tuple[Decoder[object], str]:
    """Also returns a fingerprint of the weights."""
    source = open_source(launch, Path(launch.folder), FAMILIES[setup.spec.architecture], setup)
    # Torch's idle threads spin, and would take cores from the kernels and the front.
    torch.set_num_threads(setup.threads if kernels == "reference" else 1)
    ops = open_backend(kernels, setup)
    weights = load_weights(source, ops, lambda done, total: report(Loading("weights", done, total)))
    return Decoder(ops, weights), source.fingerprint


def open_source(launch: Launch, folder: Path, family: Family, setup: Setup) -> Fingerprinted:
    """Only a worker whose pages can leave it takes the time for a true fingerprint."""
    spec, device = setup.spec, setup.device
    weight_bytes = spec.held_on(device.type).total_bytes(setup.dtype.itemsize)
    if weight_bytes > (free := machine.free_bytes(device)):
        raise StartupError(
            f"too little memory: the weights take {weight_bytes / 2**30:.1f} GiB, and {device} has "
            f"{free / 2**30:.1f} GiB free"
        )
    dummy = launch.options.load_format == "dummy"
    source = RandomWeights(setup.dtype, device) if dummy else Checkpoint(folder, family, setup.dtype, device)
    needed = bool(launch.peering or launch.options.kv_cache_config.disk_cache_size)
    # The same stored weights give other results once they are rounded here.
    return Fingerprinted(source, _rounding(spec).encode(), needed)


def _rounding(spec: ModelSpec) -> str:
    scheme = spec.quantization
    return f"{scheme and (scheme.dtype, scheme.granularity, scheme.static_inputs)} {spec.fp8_cache}"
