"""Pages that come back from host memory and from disk."""

import errno
import os
import shutil
import stat
import threading
from functools import partial

import pytest

from ekiden.core import tiers
from ekiden.core.errors import StartupError
from ekiden.worker.tiers import disk
from tests.support.backends import CPU, REFERENCE, cases
from tests.support.driver import drive, random_tokens, request

pytestmark = pytest.mark.slow

BLOCK, PAGE_BYTES = 16, 2 * 2 * 2 * 16 * 32 * 2  # of the small Llama
PROMPTS = [request(random_tokens(seed, 200), max_tokens=9, logprobs=2, temperature=1.0, seed=seed) for seed in range(3)]


@pytest.fixture
def on_disk(checkpoint, tmp_path):
    """Starts a worker whose pool holds one of the prompts."""

    def start(family="Llama", size=2**24, dtype="bfloat16", backend=CPU, **kv):
        kv = {"tokens_per_block": BLOCK, "max_tokens": 256, "disk_cache_size": size, **kv}
        return drive(checkpoint(family), kv=kv | {"disk_cache_path": str(tmp_path / "kv")}, dtype=dtype, **backend)

    return start


def files(tmp_path):
    return sorted((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_returning_and_preempted_requests_reload(checkpoint, tmp_path, tier, family, options):
    kv = {"tokens_per_block": BLOCK, "max_tokens": 512, f"{tier}_cache_size": 2**24}
    kv |= {"disk_cache_path": str(tmp_path)} if tier == "disk" else {}
    with drive(checkpoint(family), kv=kv, **options) as driver:
        restart = partial(driver.restart, store=driver.worker.store, pages=16 if family == "Llama" else 34)
        plain = driver.plain(PROMPTS)
        assert restart().run_each(PROMPTS) == plain
        computed = driver.stats.computed_tokens
        assert (again := driver.run_each(PROMPTS)) == plain
        assert all(output.cached_tokens >= 192 for output in again)
        assert driver.stats.computed_tokens - computed <= 3 * 8 < 192 <= driver.stats.reloaded_tokens

        victim = request(random_tokens(9, 200), max_tokens=40, logprobs=1)
        [wanted], id_ = driver.plain([victim]), restart().submit(victim)
        while len(driver.outputs[id_].tokens) < 12:
            driver.step()
        driver.run([request(random_tokens(seed, 240), priority=1.0, max_tokens=1) for seed in (7, 8)])
        assert (driver.outputs[id_], driver.stats.preemptions > 0) == (wanted, True)
        assert driver.stats.reloaded_tokens > 0 and driver.stats.computed_tokens == 200 + 2 * 240


def test_a_host_tier_smaller_than_the_pool_still_adds_to_it(checkpoint):
    kv = {"tokens_per_block": BLOCK, "max_tokens": 64 * BLOCK, "host_cache_size": 48 * PAGE_BYTES}
    prompts = [request(random_tokens(seed, 8 * BLOCK + 1), max_tokens=1) for seed in range(9)]
    with drive(checkpoint("Llama"), kv=kv, dtype="bfloat16", **CPU) as driver:
        driver.run_each(prompts)
        assert driver.run(prompts[:1])[0].cached_tokens == driver.stats.reloaded_tokens == 8 * BLOCK


def test_the_disk_is_private_and_survives_a_restart(on_disk, tmp_path):
    with on_disk() as driver:
        wanted = driver.run_each(PROMPTS)
    assert len(files(tmp_path)) == 3 * 13
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "kv").rglob("*")} == {0o600, 0o700}
    with on_disk() as driver:
        assert driver.run_each(PROMPTS) == wanted
        assert driver.stats.reloaded_tokens == 3 * 192
        with on_disk() as second:  # beside a running worker it gets a folder of its own
            assert second.run(PROMPTS[:1])[0].cached_tokens == 0
    (tmp_path / "kv" / f"ekiden-{os.getuid()}").chmod(0o755)
    with pytest.raises(StartupError, match="no one else can open"):
        on_disk(backend=REFERENCE).__enter__()


DAMAGES = {
    "a flipped bit": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "half written": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "too long": lambda data, other: data + b"!",
    "another version": lambda data, other: data.replace(disk.MAGIC, b"ekidnkv2"),
    "another page's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_replaced(on_disk, tmp_path, damage):
    with on_disk() as driver:
        wanted = driver.run(PROMPTS[:1])
    contents = {path: path.read_bytes() for path in files(tmp_path)}
    paths = list(contents)
    for path, other in zip(paths[::2], paths[1::2], strict=False):
        path.write_bytes(DAMAGES[damage](contents[path], contents[other]))
    for reloaded in (0, 192):
        with on_disk() as driver:
            assert (driver.run(PROMPTS[:1]), driver.stats.reloaded_tokens) == (wanted, reloaded)


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"max_attention_window": [5000, 50]}, {"family": "Qwen3"}])
def test_another_models_pages_are_misses(on_disk, change):
    for options in ({}, change):
        with on_disk(**options) as driver:
            assert driver.run(PROMPTS[:1])[0].cached_tokens == 0


def test_the_disk_keeps_within_its_size_also_when_that_shrinks(on_disk, tmp_path):
    for pages in (20, 14):
        with on_disk(size=pages * (PAGE_BYTES + 44)) as driver:
            assert len(files(tmp_path)) <= pages
            driver.run_each(PROMPTS)
        assert len(files(tmp_path)) == pages


def test_a_full_disk_is_no_error(on_disk, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk.os, "replace", fail)
    with on_disk() as driver:
        assert driver.run_each(PROMPTS * 2) == driver.plain(PROMPTS) * 2
    assert (files(tmp_path), caplog.text.count("No space left")) == ([], 1)


def test_a_disk_that_hangs_is_a_miss(on_disk, monkeypatch):
    with on_disk() as driver:
        wanted = driver.run_each(PROMPTS)
    woken, read = threading.Event(), disk.Disk.read
    monkeypatch.setattr(disk.Disk, "read", lambda *args: woken.wait() and read(*args))
    monkeypatch.setattr(tiers, "LOAD_TIMEOUT_SEC", 0.05)
    with on_disk() as driver:
        try:
            assert (driver.run_each(PROMPTS), driver.stats.reloaded_tokens) == (wanted, 0)
        finally:
            woken.set()


def test_a_folder_put_in_the_place_of_a_deleted_one_gets_no_pages(tmp_path):
    tier, page = disk.Disk(str(tmp_path), 10**6, 64, b"model"), memoryview(bytes(64))
    assert tier.write(b"a", page, tier.reserve(b"a"))
    [folder] = {path.parent for path in files(tmp_path)}
    shutil.rmtree(folder)
    folder.mkdir()
    assert not tier.write(b"b", page, tier.reserve(b"b")) and not files(tmp_path)
    tier.close()
