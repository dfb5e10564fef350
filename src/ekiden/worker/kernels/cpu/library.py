"""The compiled kernels: built by Numba once, then kept on disk as one object file for each dtype and CPU.

Numba's own cache watches only the file of the cached function, and using it means importing Numba. This one is keyed
by every kernel file, and a warm start needs only LLVM's loader.
"""

import ctypes
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

logger = logging.getLogger(__name__)

_SYMBOL = "ekiden_work"
_HERE = Path(__file__).parent
SOURCES = (_HERE / "program.py", _HERE.parent / "ops.py", *sorted((_HERE / "native").glob("*.py")))
_NUMBA_TARGET = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Library:
    """Code loaded into this process."""

    def __init__(self, code: bytes) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # Numba's calling convention puts places for a result and an exception before the arguments.
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 8)
        self._work = signature(self._engine.get_function_address(_SYMBOL))
        self._unused = (ctypes.c_int64 * 2)()

    def work(self, team: int, member: int, entry: int = 0, rows: int = 0, spans: int = 0) -> None:
        """`native.teamwork.work`, without the GIL."""
        self._work(self._unused, self._unused, team, member, entry, rows, spans, 0)


@cache
def load_library(dtype: str) -> Library:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    path = cache_path(dtype)
    code = read_checked(path)
    if code is None:
        with _one_at_a_time(path.parent):
            code = read_checked(path) or _compile(dtype, path)
    return Library(code)


def _compile(dtype: str, path: Path) -> bytes:
    logger.info("Compiling the CPU kernels for %s; later starts will find them in %s", dtype, path.parent)
    from ekiden.worker.kernels.cpu.native.build import build

    code = build(dtype, _SYMBOL)
    write_checked(path, code)
    return code


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Workers that start together compile once between them, where the cache can be written."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def cache_path(dtype: str) -> Path:
    """A name that changes with anything that the code depends on."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    facts = (
        [source.read_bytes() for source in SOURCES],
        [version("numba"), version("llvmlite"), llvm.get_process_triple(), llvm.get_host_cpu_name(), features],
        [os.environ.get(name) for name in _NUMBA_TARGET],
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ekiden", "cpu")
    return folder / f"{dtype}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.bin"


def read_checked(path: Path) -> bytes | None:
    """The file's contents, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write_checked(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that processes that start together never see part of a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    except OSError as error:
        logger.warning("Cannot keep the compiled CPU kernels, so the next start will compile them again: %s", error)
