"""The cache of compiled kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ekiden.worker.kernels.cpu import library, program
from ekiden.worker.kernels.cpu.library import cache_folder, read_checked, write_checked


@pytest.mark.parametrize("name", ["NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"])
def test_the_key_follows_numbas_target(monkeypatch, name):
    monkeypatch.delenv(name, raising=False)
    before = cache_folder()
    monkeypatch.setenv(name, "")
    assert cache_folder() != before


def test_the_key_follows_the_host(monkeypatch):
    before = cache_folder()
    monkeypatch.setattr(library.llvm, "get_host_cpu_name", lambda: "another")
    assert cache_folder() != before


def test_the_key_follows_every_source(monkeypatch, tmp_path):
    sources, keys = library.SOURCES, {cache_folder()}
    edited = tmp_path / "edited.py"
    for source in sources:
        edited.write_bytes(source.read_bytes() + b"\n")
        monkeypatch.setattr(library, "SOURCES", [edited if other == source else other for other in sources])
        keys.add(cache_folder())
    assert len(keys) == 1 + len(sources)


def test_the_kernels_import_nothing_of_ours_outside_the_key():
    package = Path(library.__file__).parents[4]
    for source in library.SOURCES:
        if source.name == "ops.py":  # The kernels take a few constants from it, and nothing that it imports.
            continue
        for line in source.read_text().splitlines():
            if line.startswith("from ekiden"):
                _, module, _, name, *_ = line.split()
                path = package / module.replace(".", "/")
                assert (path / f"{name}.py" if path.is_dir() else path.with_suffix(".py")) in library.SOURCES


def test_a_damaged_file_is_a_miss(tmp_path):
    path = tmp_path / "new" / "kernels.bin"
    assert read_checked(path) is None
    write_checked(path, b"code")
    assert read_checked(path) == b"code"
    for damaged in (b"", path.read_bytes()[:-1], path.read_bytes()[:-1] + b"?"):
        path.write_bytes(damaged)
        assert read_checked(path) is None


def test_writers_that_race_never_expose_part_of_a_file(tmp_path):
    path, codes = tmp_path / "kernels.bin", [bytes([index]) * 200_000 for index in range(20)]

    def write_then_read(code):
        write_checked(path, code)
        return read_checked(path)

    with ThreadPoolExecutor(4) as pool:
        assert all(code in codes for code in pool.map(write_then_read, codes))
    assert list(tmp_path.iterdir()) == [path]


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    write_checked(tmp_path / "file" / "kernels.bin", b"code")
    assert "compile them again" in caplog.text


@pytest.mark.slow
def test_a_kernel_is_compiled_for_each_type_that_it_touches():
    variants = [("bfloat16", "bfloat16"), ("float32", "float32"), ("float32", "int8")]
    assert len({library.kernel_address(program.Matmul, *types) for types in variants}) == 3
    assert len({library.kernel_address(program.Sample, *types) for types in variants}) == 1


@pytest.mark.slow
def test_a_warm_start_does_not_import_numba():
    library.work_address()
    script = (
        "import sys; from ekiden.worker.kernels.cpu.library import work_address; work_address();"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
