import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from client.conftest import spawn, stopped  # noqa: F401


@pytest.fixture(params=["local", "remote", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def ranks(store):
    """Runs each function as one writer of a draft of "set". Gives their revisions, or errors."""

    def run(*bodies, **options):
        def write(rank):
            try:
                terms = {"tag": "t", "writers": len(bodies), "rank": rank} | options
                with store.draft("set", **terms) as draft:
                    draft_is_full.wait()
                    bodies[rank](draft)
            except Exception as error:
                return error.with_traceback(None)
            return draft.revision

        draft_is_full = threading.Barrier(len(bodies), timeout=30)
        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(threads.map(write, range(len(bodies))))

    return run
