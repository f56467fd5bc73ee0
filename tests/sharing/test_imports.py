"""What `import tensord` loads and offers."""

import tensord
from harness import finish, python


def test_sharing_arrays_loads_no_heavy_library(store, transport):
    script = python(
        """
        store = tensord.connect(sys.argv[1], transport=sys.argv[2])
        store.publish("m", {"w": np.zeros(100_000), "b": [1, 2]})
        store.fetch_all("m")
        heavy = {"ml_dtypes", "pyarrow", "torch", "typer", "rich", "tensord_server"}
        print(*sorted(heavy & set(sys.modules)))
        """,
        store.address,
        transport,
    )
    assert finish(script) == "\n"


def test_without_torch_the_error_names_the_extra(store):
    store.feed("x", [1])
    script = python(
        """
        sys.modules["torch"] = None
        try:
            tensord.connect(sys.argv[1]).fetch("x", framework="torch")
        except tensord.InvalidArgument as error:
            print(error)
        """,
        store.address,
    )
    assert "extra `torch`" in finish(script)


def test_the_export_lists():
    errors = """AlreadyExists Conflict InvalidArgument NotAllocated NotFound OutOfMemory
        PermissionDenied TensordError Timeout Unavailable"""
    records = "CompactResult PageMap PinInfo PlaceStats ReleaseResult TensorInfo TensorSet"
    records += " ClusterInfo ClusterSet Draft DraftInfo Shard Version VersionInfo"
    records += " Ragged SpaceInfo Usage Batch Queue QueueStats FollowerInfo SetStatus"
    functions = "Follower attach concat follow meta_parameters padded ragged stack unragged where"
    twins = "DenseTensor Expression Store StringTensor Tensor connect"
    assert tensord.__all__ == sorted(
        f"{errors} {records} {twins} SnapshotResult Tls aio {functions}".split()
    )
    assert tensord.aio.__all__ == sorted(f"{twins} Draft Version follow".split())
    for module in (tensord, tensord.aio):
        assert all(hasattr(module, name) for name in module.__all__)


def test_a_library_that_another_thread_is_still_importing_fails_no_call(store):
    script = python(
        """
        from types import ModuleType
        for name in ("torch", "torch.distributed.tensor", "jax", "pyarrow"):
            sys.modules[name] = ModuleType(name)
        store = tensord.connect(sys.argv[1])
        store.feed("x", [1.0] * 100_000)
        store.feed("ragged", tensord.ragged([[1], [2, 3]]))
        store.publish("m", {"w": [1.0]}, dtype="float16")
        store.publish_tree("tree", {"w": np.ones(2)})
        store.fetch_into("tree", {"w": np.zeros(2)})
        print(len(store.list()))
        """,
        store.address,
    )
    assert finish(script) == "4\n"


def test_threads_may_be_the_first_to_need_a_library(store):
    script = python(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        store, start = tensord.connect(sys.argv[1]), threading.Barrier(8)
        def work(n):
            start.wait()
            while n % 2 and "pyarrow" not in sys.modules:
                store.feed(f"w{n}", [n])
            store.feed(f"w{n}", ["a", "b"])
            store.publish(f"set{n}", {"w": [1.0]}, dtype="bfloat16")
            return store.fetch(f"w{n}", framework="arrow").to_pylist()
        with ThreadPoolExecutor(8) as threads:
            print(list(threads.map(work, range(8))) == [["a", "b"]] * 8)
        """,
        store.address,
    )
    assert finish(script) == "True\n"
