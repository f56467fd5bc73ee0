"""A folder that cannot be adopted is refused by name, and is left as it is."""

import gc
import json
import os
import random
import shutil
import stat
import subprocess
import sys
import weakref
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, finish, python, random_bytes, run_command, until
from restarts.support import files
from restarts.test_state import with_history
from snapshots.support import PLACES, check_populated, populate
from tensord_server import Server


@contextmanager
def serving(folder, places=PLACES, **options):
    with (
        Server(places, memory_dir=folder, **options) as server,
        tensord.connect(server.address) as store,
    ):
        yield store


@pytest.fixture
def filled(folder):
    with serving(folder) as store:
        populate(store)
    return folder


def assert_refused(folder, match, places=PLACES, **options):
    before = files(folder)
    with pytest.raises(tensord.TensordError, match=match):
        Server(places, memory_dir=folder, **options)
    assert files(folder) == before


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("journal", flipped(0), "journal: it is damaged: it does not begin as a journal does"),
        ("journal", flipped(33), "journal: it is damaged: its header fails its checksum"),
        ("journal", flipped(700), r"journal: it is damaged: the record at byte \d+ fails"),
        ("journal", lambda data: data[:700], r"journal: it is truncated, to 700 of \d+ bytes"),
        ("journal", lambda data: data[:40], "journal: it is truncated within its header"),
        ("journal", lambda data: b"", "journal: it is damaged"),
        ("journal", lambda data: data.replace(b"l 2", b"l 3", 1), "version 3, is newer than"),
        ("journal", None, "journal: it is missing, though the folder has 'cpu'"),
        ("holders", flipped(10), "holders: it is damaged: cell 1 fails its checksum"),
        ("holders", lambda data: data[:64], "holders: it is missing or truncated at cell 3"),
        ("holders", None, "holders: it is missing or truncated at cell 1"),
        ("pins", lambda data: b"?" * 64, "pins: it is damaged"),
        ("writes", flipped(10), "writes: it is damaged"),
        ("slides", flipped(10), "slides: it is damaged"),
        ("cpu", None, "cpu: it is missing or truncated"),
    ],
)
def test_damage(filled, name, damage, message):
    path, aside = filled / name, filled.with_name("aside")
    path.rename(aside)
    if damage:
        path.write_bytes(damage(aside.read_bytes()))
    assert_refused(filled, message)
    aside.rename(path)
    with serving(filled) as store:
        check_populated(store)


def test_a_server_that_is_too_small(filled):
    with serving(filled) as store:
        store.feed("large", random_bytes(20 * MIB))
    small = PLACES | {"cpu": "8MiB"}
    assert_refused(filled, r"cpu has 22.0 MiB of pages in use, and the capacity is 8.0", small)
    assert_refused(filled, "on disk, a place that this server lacks", {"cpu": "64MiB"})
    assert_refused(filled, "raise --max-tensors", max_tensors=5)
    with serving(filled, PLACES | {"cpu": "22MiB"}) as store:
        assert_same(store.fetch("large"), random_bytes(20 * MIB))
        store.delete("large")
        check_populated(store)


def test_a_second_server(host):
    with host.connect() as store:
        store.feed("w", 1)
        for command in (("serve", "--listen", "127.0.0.1:0", "--memory-dir"), ("free",)):
            ended = run_command(*command, host.folder)
            assert ended.returncode == 1
            assert f"{host.folder} is in use by another server" in ended.stderr
        assert store.fetch("w") == 1


def test_a_folder_that_is_no_tmpfs(tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]) == b"tmpfs\n":
        pytest.skip("the tests' own folder is on a tmpfs")
    assert_refused(tmp_path, "is not on a tmpfs")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder(filled):
    for path in filled.iterdir():
        os.chown(path, 12345, 12345)
    assert_refused(filled, "is not a file of this user's")
    os.chown(filled, 12345, 12345)
    assert_refused(filled, "belongs to another user")
    assert run_command("free", filled).returncode == 0
    assert not filled.exists()


def test_bad_options(folder):
    with pytest.raises(tensord.InvalidArgument, match="give --place cpu"):
        Server({"disk": "64MiB"}, memory_dir=folder)
    with pytest.raises(tensord.InvalidArgument, match="must be two folders"):
        Server(PLACES, memory_dir=folder, data_dir=folder)
    (file := folder.with_name("file")).touch()
    with pytest.raises(tensord.InvalidArgument, match="Not a directory"):
        Server(PLACES, memory_dir=file)


def test_its_files_are_private(filled, tmp_path):
    paths = [*filled.iterdir(), *tmp_path.glob("tensord-disk-*")]
    assert len(paths) >= 8
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


def test_a_full_tmpfs(tmp_path):
    script = """
    import os, subprocess
    import pytest
    from tensord_server import Server
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", sys.argv[1]], check=True)

    def fill(feed):
        with pytest.raises(tensord.OutOfMemory, match=f"file system of .*{sys.argv[1]}"):
            for number in range(10**6):
                feed(number)
        return number

    for start in range(2):
        with Server({"cpu": "1GiB"}, memory_dir=sys.argv[1]) as server:
            store = tensord.connect(server.address)
            if not start:
                large = fill(lambda n: store.feed(f"large/{n}", np.full(1 << 20, n, "uint8")))
                small = fill(lambda n: store.publish(f"small/{n}", {}, attrs={"a": "x" * 9999}))
                with open(os.path.join(sys.argv[1], "other"), "wb", 0) as other:
                    if os.statvfs(sys.argv[1]).f_bfree:  # The journal may have left nothing.
                        other.write(bytes(24 << 20))
            assert large > 10 and all(store.fetch_all(f"small/{n}").attrs for n in range(small))
            assert all((store.fetch(f"large/{n}") == n).all() for n in range(large))
            store["large/1"].fill(1)
            if start:
                assert store.delete_all("large") == large
                store.feed("again", np.ones(4 << 20, "uint8"))
    """
    isolated = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("a small tmpfs needs a mount namespace")
    source = "import sys, tensord, numpy as np\nif True:" + script
    subprocess.run([*isolated, sys.executable, "-c", source, tmp_path], check=True)


def records_of(data):
    at, end = 64, int.from_bytes(data[32:40], "little")
    while at < end:
        length = int.from_bytes(data[at : at + 4], "little")
        yield data[at + 8 : (at := at + 8 + length)]


def journal_of(records, old):
    """With right checksums, as docs/memory-folder.md has them."""
    words = lambda *numbers: np.array(numbers, "<u4").tobytes()  # noqa: E731
    body = b"".join(words(len(record), zlib.crc32(record)) + record for record in records)
    state = (64 + len(body)).to_bytes(8, "little") + old[40:48]
    return (old[:32] + state + words(zlib.crc32(state))).ljust(64, b"\0") + body


ODD = (None, True, -1, 0, 1, 7, 2**40, 2**70, 1.5, float("inf"), "", "a/b", "\n", [], [0], [[]], {})


def mutated(value, rng):
    if not (value and isinstance(value, list | dict)) or rng.random() < 0.1:
        return rng.choice(ODD)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


def test_fuzzed_journals_are_refused_or_can_be_read(filled, pytestconfig):
    with serving(filled) as store:
        with_history(store)
    kept = {path: path.read_bytes() for path in map(filled.joinpath, ("journal", "holders"))}
    good, rng, opened = kept[filled / "journal"], random.Random(0), 0
    for _ in range(count := 40 * pytestconfig.getoption("soak_kills")):
        records = list(records_of(good))
        at = rng.randrange(1, len(records))
        if rng.random() < 0.1:
            records[at] = rng.choice([b"", b"\xff", b"[" * 9999, records[at][:-1], *records])
        else:
            records[at] = json.dumps(mutated(json.loads(records[at]), rng)).encode()
        for path, data in (kept | {filled / "journal": journal_of(records, good)}).items():
            path.write_bytes(data)
        try:
            server = Server(PLACES, memory_dir=filled)
        except (tensord.InvalidArgument, tensord.OutOfMemory) as error:
            assert "cannot adopt" in str(error), records[at]  # noqa: PT017
            continue
        with server, tensord.connect(f"unix:{filled}/socket") as store:
            for info in store.list():  # Strings could be checked only by reading their bytes.
                if info.initialized and not isinstance(info.dtype, str):
                    store.fetch(info.name, copy=True)
            store.retained()
        opened += 1
    assert 0 < opened < count / 2


def test_a_stopped_server_leaves_nothing_in_its_process(filled):
    with Server(PLACES, memory_dir=filled) as server:
        catalog = weakref.ref(server._store.catalog)
    del server
    until(lambda: gc.collect() >= 0 and catalog() is None, 5)


def test_free(filled, tmp_path):
    with Server(PLACES, memory_dir=filled) as server:
        script = """
        store = tensord.connect(sys.argv[1])
        store.feed("unread", np.ones(20 << 20, "uint8"))
        array = store.feed("read", np.full(1 << 20, 7, "uint8")).fetch()
        print(flush=True)
        input()
        print(set(array.tolist()))
        """
        (reader := python(script, server.address)).stdout.readline()
    with (filled / "cpu").open("rb") as cpu:
        ended = run_command("free", filled)
        assert os.fstat(cpu.fileno()).st_blocks * 512 <= 4 * MIB
    assert "until they drop their arrays" in ended.stdout
    assert (filled.exists(), list(tmp_path.iterdir())) == (False, [])
    print(file=reader.stdin)
    assert finish(reader) == "{7}\n"
    assert "No such file" in run_command("free", filled).stderr


def test_free_takes_a_damaged_folder_and_only_its_own_files(filled, tmp_path):
    (filled / "journal").write_text("damaged")
    (filled / "notes").write_text("the user's")
    assert run_command("free", filled).returncode == 0
    assert [path.name for path in filled.iterdir()] == ["notes"]
    assert "is no memory folder" in run_command("free", filled).stderr
