"""The cpu backings, against the kernel's own figures."""

import os

import numpy as np
import pytest

from harness import MIB, PAGE, finish, proc_status, python, random_bytes
from tensord_server.memory import host


@pytest.mark.parametrize("collapse", [True, False])
def test_shared_pages_come_and_go(collapse, monkeypatch):
    if not collapse:
        monkeypatch.setattr(host, "MADV_COLLAPSE", 9999)  # As on a kernel that lacks it.
    backing = host.SharedBacking(64 * MIB)
    assert backing.span_bytes == 64 * 64 * MIB
    assert backing.view(0, 1).ctypes.data % PAGE == 0
    backing.commit(2 * PAGE, 3 * PAGE)
    assert os.fstat(backing.fd).st_blocks * 512 == 3 * PAGE
    data = random_bytes(PAGE)
    backing.view(2 * PAGE + 64, PAGE)[:] = data
    backing.copy(2 * PAGE, 2 * PAGE + 64, PAGE)
    backing.decommit(3 * PAGE, 2 * PAGE)
    assert os.fstat(backing.fd).st_blocks * 512 == PAGE
    assert os.pread(backing.fd, PAGE, 2 * PAGE) == data.tobytes()
    with pytest.raises(PermissionError):
        os.ftruncate(backing.fd, 0)
    backing.close()


def test_anonymous_pages_come_and_go():
    backing = host.HostBacking(128 * MIB)
    before = proc_status("self", "RssAnon")
    backing.commit(0, 66 * MIB)
    backing.view(0, PAGE)[:] = 7
    assert proc_status("self", "RssAnon") - before > 60 * MIB
    backing.decommit(PAGE, 64 * MIB)
    assert proc_status("self", "RssAnon") - before < 10 * MIB
    assert np.all(backing.view(0, PAGE) == 7)
    backing.close()


def test_the_range_shrinks_to_what_the_system_allows():
    script = """
        import resource
        from tensord_server.memory.host import SharedBacking
        resource.setrlimit(resource.RLIMIT_AS, (24 << 30, 24 << 30))
        print(SharedBacking(1 << 30).span_bytes >> 30)
    """
    assert finish(python(script)).strip() == "16"
