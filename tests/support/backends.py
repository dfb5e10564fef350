"""The back ends that this machine can run, as worker options."""

import sys

import pytest
import torch

from tests.support import interpreter

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# Triton decides between compiling and interpreting when a kernel is defined, so one process can do only one.
CAN_INTERPRET = not HAS_GPU and sys.platform == "linux"
needs_interpreter = pytest.mark.skipif(not CAN_INTERPRET, reason="needs Triton and no GPU")

REFERENCE = {"device": "cpu", "kernels": "reference", "cpu_threads": 1}
CPU = {"device": "cpu", "kernels": "cpu", "cpu_threads": 2}
CUDA = {"device": "cuda", "kernels": "cuda"}
INTERPRETED = {"device": "cpu", "kernels": "cuda"}


def cases(*dtypes, reference=False, interpreted=True):
    """One parameter for each fast back end and dtype. Triton's interpreter has no bfloat16."""
    slow = pytest.mark.slow
    rows = [("reference", REFERENCE, [])] * reference + [("cpu", CPU, [slow]), ("gpu", CUDA, [slow, needs_gpu])]
    rows += [("interpreted", INTERPRETED, [slow, needs_interpreter])] * interpreted
    return [
        pytest.param({**options, "dtype": dtype}, id=f"{name}-{dtype}", marks=marks)
        for name, options, marks in rows
        for dtype in dtypes
        if (name, dtype) != ("interpreted", "bfloat16")
    ]


def is_interpreted(options):
    return options["kernels"] == "cuda" and options["device"] == "cpu"


if CAN_INTERPRET:
    interpreter.enable()
