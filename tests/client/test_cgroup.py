"""The memory limit, read from made-up /proc and /sys trees."""

import os

import pytest

from harness import MIB
from tensord_server.cgroup import memory_limit

MACHINE = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
V1 = "memory.limit_in_bytes"
CASES = {
    "no cgroups": (None, {}, MACHINE),
    "v2": ("0::/a/b", {"a/b/memory.max": 64 * MIB}, 64 * MIB),
    "v2, unlimited": ("0::/a", {"a/memory.max": "max"}, MACHINE),
    "v2, tighter parent": ("0::/a/b", {"a/b/memory.max": 9 * MIB, "a/memory.max": MIB}, MIB),
    "v2, container": ("0::/", {"memory.max": MIB}, MIB),
    "v2, sibling": ("0::/a", {"b/memory.max": MIB}, MACHINE),
    "v2, colon in the path": ("0::/a:b", {"a:b/memory.max": MIB}, MIB),
    "v1": ("5:cpu:/x\n4:blkio,memory:/a\n0::/", {f"memory/a/{V1}": MIB}, MIB),
    "v1, container": ("4:memory:/docker/abc", {f"memory/{V1}": MIB}, MIB),
    "v1, unlimited": ("4:memory:/", {f"memory/{V1}": 2**63 - 4096}, MACHINE),
    "unreadable limit": ("0::/a", {"a/memory.max/folder": 1, "memory.max": MIB}, MIB),
    "odd lines": ("\nnonsense\n0::/", {"memory.max": MIB}, MIB),
    "path that is not UTF-8": ("0::/\udcff", {"\udcff/memory.max": MIB}, MIB),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(tmp_path, case):
    membership, limits, expected = CASES[case]
    files = {f"sys/fs/cgroup/{path}": limit for path, limit in limits.items()}
    if membership is not None:
        files["proc/self/cgroup"] = membership
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(os.fsencode(f"{content}\n"))
    assert memory_limit(tmp_path) == expected
