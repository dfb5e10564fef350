"""The compiled kernels: built by Numba once, then kept on disk as one object file for each op, dtype and CPU.

Numba's own cache watches only the file of the cached function, and using it means importing Numba. This one is keyed
by every kernel file, and a warm start needs only LLVM's loader. A model pays for the kernels that it uses alone.
"""

import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from ekiden.worker.kernels.cpu.program import Heads, Values

logger = logging.getLogger(__name__)

_SYMBOL = "ekiden_kernel"
_HERE = Path(__file__).parent
SOURCES = (_HERE / "program.py", _HERE.parent / "ops.py", *sorted((_HERE / "native").glob("*.py")))
_NUMBA_TARGET = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")
_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def kernel_address(op: Any, dtype: str, stored: str) -> int:
    """The code for a record of `program`, given the types of its `Values` and `Stored`."""
    types = (dtype, stored) if any(hint in (Values, Heads) for hint in op.__annotations__.values()) else ()
    return int(_load(op.__name__, *types).get_function_address(_SYMBOL))


def work_address() -> int:
    """The code of `native.teamwork.work`."""
    return int(_load("work").get_function_address(_SYMBOL))


@cache
def _load(*variant: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    path = _folder() / f"{'-'.join(variant)}.bin"
    code = read_checked(path)
    if code is None:
        with _one_at_a_time(path.parent):
            code = read_checked(path) or _compile(variant, path)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _compile(variant: tuple[str, ...], path: Path) -> bytes:
    code = _compiler()(_SYMBOL, *variant)
    write_checked(path, code)
    return code


@cache
def _compiler() -> Callable[..., bytes]:
    logger.info("Compiling CPU kernels; later starts will find them in %s", _folder().parent)
    from ekiden.worker.kernels.cpu.native.build import build

    return build


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Workers that start together compile once between them, where the cache can be written."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def cache_folder() -> Path:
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
    return folder / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


_folder = cache(cache_folder)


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
