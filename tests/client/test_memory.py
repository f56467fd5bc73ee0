"""Memory and descriptors, by the kernel's own figures."""

import resource

import numpy as np
import pytest

import tensord
from harness import (
    GIB,
    KIB,
    MIB,
    ServerProcess,
    assert_same,
    finish,
    proc_status,
    python,
    random_bytes,
    until,
)


def test_the_kernels_figures_fall_by_what_release_reports(transport):
    with (
        ServerProcess(capacity="1GiB") as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        store.feed("x", np.broadcast_to(np.ones(MIB, "u1"), (512, MIB)))
        assert store.fetch("x").all()
        store.delete("x")
        until(lambda: store.stats().allocated_bytes == 0)
        assert server.kernel_bytes() == 512 * MIB
        assert store.release().released_bytes == 512 * MIB
        assert server.kernel_bytes() == 0
        assert proc_status(server.pid, "RssShmem") < MIB


def test_a_large_tensor_fits_among_scattered_gaps(transport):
    with (
        ServerProcess(capacity="128MiB") as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        for number in range(128):
            store.feed(f"t{number}", random_bytes(MIB, number))
        with pytest.raises(tensord.OutOfMemory, match=r"48\.0 MiB.*128\.0 MiB"):
            store.create("large", 48 * MIB, "uint8")
        for number in range(0, 128, 2):
            store.delete(f"t{number}")
        store.feed("large", random_bytes(48 * MIB))
        assert server.kernel_bytes() <= 128 * MIB
        assert_same(store.fetch("large"), random_bytes(48 * MIB))
        for number in range(1, 128, 2):
            assert_same(store.fetch(f"t{number}"), random_bytes(MIB, number))


def test_compact_halves_a_checkerboard_under_a_reader(spawn, record_property):
    script = """
        import select
        store = tensord.connect(sys.argv[1])
        reads = 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            number = reads * 14 % 4096 + 1
            assert (store.fetch(f"t{number}") == np.random.PCG64(number).random_raw(8192)).all()
            if not reads:
                print("ready", flush=True)
            reads += 1
        print(reads)
    """
    with ServerProcess(capacity="256MiB") as server, tensord.connect(server.address) as store:
        for number in range(4096):
            store.feed(f"t{number}", random_bytes(64 * KIB, number).view("u8"))
        for number in range(0, 4096, 2):
            store.delete(f"t{number}")
        assert server.kernel_bytes() == 256 * MIB
        reader = spawn(script, server.address)
        result = store.compact()
        kernel_bytes = server.kernel_bytes()
        reads = int(finish(reader))
        record_property("kernel_mib", kernel_bytes / MIB)
        record_property("moved_mib", result.moved_bytes / MIB)
        assert reads > 1
        assert kernel_bytes == 256 * MIB - result.released_bytes <= 136 * MIB
        for number in range(1, 4096, 2):
            assert_same(store.fetch(f"t{number}"), random_bytes(64 * KIB, number).view("u8"))


def test_2_5_gib_go_both_ways_over_grpc_in_little_extra_memory(record_property):
    nbytes, row_words = 5 * GIB // 2, MIB // 8
    rows = nbytes // MIB
    # Overlapping windows: every row differs, and the source takes about 1 MiB.
    words = random_bytes(8 * (row_words + rows - 1)).view("u8")
    value = np.lib.stride_tricks.sliding_window_view(words, row_words)
    with (
        ServerProcess(capacity="3GiB") as server,
        tensord.connect(server.address, transport="grpc") as store,
    ):
        idle = proc_status(server.pid, "VmRSS")
        assert store.feed("x", value).nbytes == nbytes
        fetched = store.fetch("x")
        extra = proc_status(server.pid, "VmHWM") - idle - nbytes
    record_property("extra_mib", extra / MIB)
    assert (fetched.shape, fetched.dtype) == (value.shape, value.dtype)
    assert all(map(np.array_equal, fetched, value))
    assert extra < 200 * MIB


def test_many_tensors_and_connections_need_few_descriptors():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with tensord.connect(sys.argv[1]) as store:
            held = [store.feed(f"t{n}", np.full(8192, n)).fetch() for n in range(5000)]
            assert len(store.pins()) == 5000
            assert all((array == n).all() for n, array in enumerate(held))
        ways = [(sys.argv[1], "local"), (sys.argv[1], "grpc"), (f"unix:{sys.argv[2]}", "local")]
        for n in range(1000):
            address, transport = ways[n % 3]
            with tensord.connect(address, transport=transport) as store:
                assert store.fetch(f"t{n}")[-1] == n
    """
    with ServerProcess() as server:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (256, 256))
        finish(python(script, server.address, server.socket_path))
        with tensord.connect(server.address) as store:
            until(lambda: not store.pins())
