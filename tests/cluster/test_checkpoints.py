"""PyTorch's distributed checkpoints, with each rank on a server of its own."""

import secrets

import pytest

from harness import ROOT, finish, python

torch = pytest.importorskip("torch", "2.7")
pytest.importorskip("transformers")

_MODULES = (
    "pytest",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama",
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a job of versions/job.py, and returns what each rank has printed."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"sys.path.insert(0, {str(ROOT / 'tests')!r}); import versions.job as j; j.main()"

    def start(members, name):
        meeting = tmp_path / secrets.token_hex(4)
        ranks = [
            python(
                script, member.address, "local", meeting, rank, len(members), name, modules=_MODULES
            )
            for rank, member in enumerate(members)
        ]
        try:
            return list(map(finish, ranks))
        finally:
            for process in ranks:
                process.kill()

    return start


def test_a_job_resumes_bit_for_bit_after_the_loss_of_a_host(cluster, run):
    doomed, survivor = cluster.spawn(lease=20), cluster.embed()
    expected = run([doomed, survivor], "save_with_replicas")
    doomed.kill()
    assert run([cluster.embed(), survivor], "resume_from_replicas") == expected


def test_a_checkpoint_of_three_times_any_capacity_resumes_on_fewer_ranks(cluster, run):
    members = [cluster.embed("16MiB") for _ in range(4)]
    run(members, "save_large")
    assert [member.allocated() >> 20 for member in members] == [12] * 4
    run(members[1:], "load_large")
