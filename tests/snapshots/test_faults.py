"""Damaged folders, stores that no longer fit, a second server, and full disks."""

import hashlib
import os
import resource
import subprocess
from contextlib import suppress

import pytest

import tensord
from harness import KIB, MIB, TENSORD, ServerProcess, assert_same, random_bytes
from snapshots.support import PLACES, files, serving
from tensord_server import Server

PACK = "data-00000001.bin"


@pytest.fixture
def folder(tmp_path):
    """A snapshot, and the leftovers of a killed one."""
    with serving(tmp_path, PLACES) as store:
        store.feed("x", random_bytes(9 * MIB))
        store.feed("y", 1, place="disk")
    (tmp_path / "manifest.new").write_text("half")
    (tmp_path / "data-00000002.bin").write_text("half")
    return tmp_path


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB."""
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("kept_every", [None, 8], ids=["empty pages", "fragmented pages"])
def test_the_disk_place_gives_up_the_room_that_a_snapshot_needs(small_disk, kept_every):
    places, names = {"cpu": "8MiB", "disk": "512MiB"}, []
    with serving(small_disk, places) as store:
        with suppress(tensord.OutOfMemory):
            while True:
                names.append(store.create(f"t{len(names)}", 256 * KIB, "uint8", "disk").name)
        assert store.stats("disk").reserved_bytes == 8 * MIB
        kept = [] if kept_every is None else names[1::kept_every]
        for name in set(names) - set(kept):
            store.delete(name)
        store.feed("x", random_bytes(3 * MIB))
    with serving(small_disk, places) as store:
        assert_same(store.fetch("x"), random_bytes(3 * MIB))
        assert set(store) == {"x", *kept}


def refusal(folder, places=PLACES, **options):
    before = files(folder)
    with pytest.raises(tensord.TensordError) as caught:
        Server(places, data_dir=folder, **options).stop()
    assert files(folder) == before
    return str(caught.value)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def resealed(manifest, old, new):
    body = manifest[: manifest.rindex(b"sha256 ")].replace(old, new)
    return body + f"sha256 {hashlib.sha256(body).hexdigest()}\n".encode()


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        (PACK, lambda data: flipped(data, 5 * MIB), "fail their checksum"),
        (PACK, lambda data: flipped(data, len(data) - 1), "fail their checksum"),
        (PACK, lambda data: data[:-1], "truncated"),
        (PACK, lambda data: data + b"\0", "damaged"),
        (PACK, None, "missing"),
        ("manifest", lambda data: flipped(data, 40), "fails its checksum"),
        ("manifest", lambda data: data[:-80], "truncated"),
        ("manifest", lambda data: b"", "damaged"),
        ("manifest", lambda data: resealed(data, b"snapshot 3", b"snapshot 4"), "4, is newer"),
        ("manifest", lambda data: resealed(data, b"uint8", b"uint7"), "malformed"),
        ("manifest", None, "missing"),
    ],
)
def test_damage_is_named_and_nothing_is_overwritten(folder, name, harm, cause):
    path = folder / name
    whole = path.read_bytes()
    path.unlink()
    if harm:
        path.write_bytes(harm(whole))
    _, named, told = refusal(folder).partition(f"{path}: ")
    assert named
    assert cause in told
    path.write_bytes(whole)
    with serving(folder, PLACES) as store:
        assert_same(store.fetch("x"), random_bytes(9 * MIB))


@pytest.mark.parametrize(
    ("places", "options", "cause"),
    [
        ({"cpu": "64MiB"}, {}, "'y' belongs on disk, a place that this server lacks"),
        ({"cpu": "8MiB", "disk": "8MiB"}, {}, "its 9.0 MiB on cpu no longer fit"),
        (PLACES, {"max_tensors": 1}, "it has 2 tensors and sets, and the limit is 1"),
    ],
)
def test_a_store_that_no_longer_fits_is_refused(folder, places, options, cause):
    assert f"{folder / 'manifest'}: {cause}" in refusal(folder, places, **options)


def test_a_second_server_is_refused_in_one_line_and_the_first_serves_on(tmp_path):
    command = [TENSORD, "serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path]
    with serving(tmp_path) as store:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (1, "")
        (line,) = done.stderr.splitlines()
        assert f"{tmp_path} is in use by another server" in line
        store.feed("x", 1)
        assert store.snapshot().tensors == 1


def test_a_file_size_limit_fails_snapshots_and_the_stop_but_keeps_the_last(tmp_path):
    server = ServerProcess("--data-dir", tmp_path, stderr=subprocess.PIPE)
    with server, server.process.stderr as log, tensord.connect(server.address) as store:
        store.feed("kept", 1)
        store.snapshot()
        before = files(tmp_path)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (64 * KIB, 64 * KIB))
        store.publish("big", {}, attrs={"overflows": "the manifest" * 10_000})
        for nbytes in (KIB, 3 * MIB):
            store.feed("lost", random_bytes(nbytes))
            with pytest.raises(tensord.OutOfMemory, match="The last one is whole"):
                store.snapshot()
            assert (files(tmp_path), store.pins()) == (before, [])
        assert server.stop() == 1
        *_, stopping, last = log.read().splitlines()
    assert "stopping on SIGTERM" in stopping
    assert f"cannot write a snapshot to {tmp_path}: File too large" in last
    with serving(tmp_path) as store:
        assert list(store) == ["kept"]


def test_a_full_disk_keeps_the_last_snapshot_and_deleting_is_a_way_out(small_disk):
    with serving(small_disk) as store:
        store.feed("kept", random_bytes(3 * MIB))
        store.feed("dead", random_bytes(4 * MIB))
        store.snapshot()
        before = files(small_disk)
        store.feed("new", random_bytes(2 * MIB))
        with pytest.raises(tensord.OutOfMemory, match="No space left"):
            store.snapshot()
        assert files(small_disk) == before
        store.delete("new")
        store.delete("dead")
        assert store.snapshot().written_bytes == 0  # Though there is no room to reclaim `dead`.
    with serving(small_disk) as store:
        assert list(store) == ["kept"]
        assert_same(store.fetch("kept"), random_bytes(3 * MIB))


def test_a_full_disk_under_the_disk_place_is_a_typed_error(small_disk):
    arguments = ("--data-dir", small_disk, "--place", "disk=64MiB")
    server = ServerProcess(*arguments, capacity="16MiB", stderr=subprocess.DEVNULL)
    with server, tensord.connect(server.address) as store:
        with pytest.raises(tensord.OutOfMemory, match="No space left"):
            store.feed("direct", random_bytes(12 * MIB), place="disk")
        store.feed("first", random_bytes(10 * MIB))
        with pytest.raises(tensord.OutOfMemory, match="No space left"):
            store.feed("pushing it out", random_bytes(10 * MIB))
        assert_same(store.fetch("first"), random_bytes(10 * MIB))
