import gc
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tensord
from harness import ServerProcess, until

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Or TRL would report each run to the hub.
gc.set_threshold(0)  # No memory may wait for the cycle collector, in a server or in a client.
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--machine-seeds", type=int, default=2, help="The runs of the cluster's state machine."
    )
    parser.addoption(
        "--soak-kills",
        type=int,
        default=8,
        help="The soak tests run until they have killed so many.",
    )
    parser.addoption(
        "--soak-calls", type=int, default=300, help="The calls between two kills of the server."
    )
    parser.addoption(
        "--all-faults",
        action="store_true",
        help="Kill and freeze at every step of a cluster's work.",
    )
    parser.addoption("--queue-items", type=int, default=600, help="For the queue's test of kills.")
    parser.addoption("--list-skipped", metavar="FILE", help="Write there which tests were skipped.")


def pytest_collection_modifyitems(items):
    """The longest tests go first, or the other workers would idle beside them at the end."""
    items.sort(key=lambda item: item.path.name != "test_state_machine.py")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        skipped = terminalreporter.stats.get("skipped", ())
        tests = sorted({report.nodeid.partition("[")[0] for report in skipped})
        Path(path).write_text("".join(f"{test}\n" for test in tests))


@pytest.fixture(scope="session")
def server():
    """One server process with 512 MiB, shared by the tests that use `store`."""
    with ServerProcess() as process:
        yield process


@pytest.fixture(params=["local", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def store(server, transport):
    """A client of the shared server, which is empty before the test and is emptied after it."""
    with tensord.connect(server.address, transport=transport) as client:
        if client.stats().allocated_bytes:  # The arrays of the last test may still be dying.
            gc.collect()
            until(lambda: client.stats().allocated_bytes == 0)
        yield client
    with tensord.connect(server.address) as client:
        names = [*client, *(version.prefix for version in client.retained())]
        for top in {name.partition("/")[0] for name in names}:
            client.delete_all(top)


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    """Self-signed certificates for 127.0.0.1, each its own authority."""
    if not shutil.which("openssl"):
        pytest.skip("the openssl program is not installed")
    folder = tmp_path_factory.mktemp("pems")
    for name in ("server", "client", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1,DNS:{name}.test "
            f"-keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
