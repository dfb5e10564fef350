import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
@pytest.mark.parametrize(("capability", "dtype"), [(90, "bfloat16"), (89, "float16"), (80, "float32")])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, dtype):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), dtype]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert {"attend", "streaming", "choose"} <= set(done.stdout.split())
