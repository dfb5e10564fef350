import pytest

from ekiden.worker import cgroups

VERSION_1 = {
    "membership": "4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/memory.stat": "total_rss 5000\n",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.stat": "total_cache 700\ntotal_rss 100\ntotal_shmem 50\n",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/job/cpu.cfs_quota_us": "150000",
    "cpu/job/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "membership": "0::/job/step\n",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": "1000",
    "job/memory.stat": "anon 100\nfile 700\nshmem 50\n",
    "job/cpu.max": "150000 100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_limits_above_this_processs_group_count(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    assert (cgroups.cpu_quota(), min(cgroups.memory_headrooms())) == (1.5, 850)
