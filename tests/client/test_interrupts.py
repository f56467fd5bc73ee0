"""Ctrl-C at any moment ends the call, and leaves a client that works and holds nothing."""

import pytest

from harness import finish, until

SCRIPT = """
    import faulthandler, random, signal
    faulthandler.dump_traceback_later(60, exit=True)
    sys.unraisablehook = lambda _: None
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    store, rng = tensord.connect(sys.argv[1], transport=sys.argv[2]), random.Random(0)
    value = np.zeros(100_000)
    store.feed("x", value)
    for turn in range(1, 301):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 8e-3))
            for _ in range(100):
                store.feed("x", value)
                store.fetch("x")
                store.stats()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            value[:] = turn  # No call may still be reading it.
        fetched = store.fetch("x", copy=True)
        assert fetched.min() == fetched.max()
    del fetched
    store.delete("x")
    print("ready", flush=True)
    input()
    store.close()
"""


@pytest.mark.parametrize("transport", ["local"])
@pytest.mark.parametrize("lane", ["local", "remote", "grpc"])
def test_interrupts_at_random_moments(store, spawn, lane):
    script = spawn(SCRIPT, store.address, lane)
    until(lambda: not store.pins() and not store.stats().allocated_bytes)
    print(file=script.stdin, flush=True)
    finish(script)
