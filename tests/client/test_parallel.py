import threading

import numpy as np
import pytest

from harness import MIB, assert_same, random_bytes
from tensord._common import parallel
from tensord._common.threads import ElasticThreads


def test_copies_of_any_shape_arrive():
    words = random_bytes(24 * MIB).view(np.uint32)
    sources = [
        words,
        words.reshape(1, -1),
        words.reshape(3, -1).T,
        words[::-1],
        words[:0],
        words[0],
    ]
    pairs = [(np.zeros(source.shape, source.dtype), source) for source in sources]
    parallel.copy_all(pairs)
    for target, source in pairs:
        assert_same(target, source)


@pytest.mark.parametrize("failing", ["caller", "helper"])
def test_no_job_outlasts_a_failure(failing):
    caller, both_began = threading.current_thread(), threading.Barrier(2)
    failed, finished = threading.Event(), []

    def job():
        both_began.wait()
        if (threading.current_thread() is caller) == (failing == "caller"):
            failed.set()
            raise KeyboardInterrupt
        failed.wait()
        finished.append(random_bytes(32 * MIB).sum())

    with pytest.raises(KeyboardInterrupt):
        parallel.run_all([job, job], 2)
    assert len(finished) == 1


def test_the_reserve_thread_serves_when_no_other_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with ElasticThreads("test") as threads:
        threads.keep_reserve()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert threads.submit(sum, [1, 2]).result() == 3
