"""From a launch to a decoder on its device."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import torch
from msgspec import structs

from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading
from ekiden.worker import machine
from ekiden.worker.kernels import open_backend
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.model.checkpoint import Checkpoint, Fingerprinted, RandomWeights, Source
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.weights import load_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_setup(launch: Launch) -> Setup:
    spec, options = launch.spec, launch.options
    dtype = spec.dtype if options.dtype == "auto" else options.dtype
    if dtype not in DTYPES:
        raise StartupError(f"the checkpoint's dtype {dtype!r} is not supported; set dtype to {' or '.join(DTYPES)}")
    if (options.max_seq_len or 0) > spec.context_length:
        raise StartupError(f"max_seq_len {options.max_seq_len} exceeds the model's context of {spec.context_length}")
    if options.kernels == "cpu" and options.device.startswith("cuda"):
        raise StartupError(f"the cpu kernels cannot run on {options.device}")
    device = machine.choose_device("cpu" if options.kernels == "cpu" else options.device, launch.share)
    max_positions = options.max_seq_len or spec.context_length
    given = islice(cycle(options.kv_cache_config.max_attention_window or spec.windows), spec.layers)
    # A window that no sequence can outgrow is no window.
    windows = (window if window and window < max_positions else None for window in given)
    return Setup(
        spec=structs.replace(spec, windows=tuple(windows)),
        dtype=DTYPES[dtype],
        device=device,
        threads=options.cpu_threads or machine.share_of_cores(launch.share),
        tokens_per_block=options.kv_cache_config.tokens_per_block,
        max_rows=options.step_tokens(on_cpu=device.type == "cpu"),
        max_sequences=options.max_batch_size,
        max_positions=max_positions,
        fp8_cache=options.kv_cache_config.dtype == "fp8",
    )


def load_decoder(
    launch: Launch, setup: Setup, kernels: str, report: Callable[[Loading], None]
) -> tuple[Decoder[object], str]:
    """Also returns a fingerprint of the weights, which only a worker with peers takes the time for."""
    spec, device = setup.spec, setup.device
    weight_bytes = (spec.layer_weights + spec.head_weights * (1 if spec.tied_head else 2)) * setup.dtype.itemsize
    if weight_bytes > (free := machine.free_bytes(device)):
        raise StartupError(
            f"too little memory: the weights take {weight_bytes / 2**30:.1f} GiB, and {device} has "
            f"{free / 2**30:.1f} GiB free"
        )
    source: Source
    if launch.options.load_format == "dummy":
        source = RandomWeights(setup.dtype, device)
    else:
        source = Checkpoint(Path(launch.folder), setup.dtype, device)
    fingerprinted = Fingerprinted(source)
    # Torch's idle threads spin, and would take cores from the kernels and the front.
    torch.set_num_threads(setup.threads if kernels == "reference" else 1)
    ops = open_backend(kernels, setup)
    weights = load_weights(
        fingerprinted if launch.peering else source, ops, lambda done, total: report(Loading("weights", done, total))
    )
    return Decoder(ops, weights), fingerprinted.fingerprint
