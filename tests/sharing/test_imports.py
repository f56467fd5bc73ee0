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
    records += " Ragged SpaceInfo Usage"
    functions = "Follower attach concat follow meta_parameters ragged stack where"
    twins = "DenseTensor Expression Store StringTensor Tensor connect"
    assert tensord.__all__ == sorted(
        f"{errors} {records} {twins} SnapshotResult Tls aio {functions}".split()
    )
    assert tensord.aio.__all__ == sorted(f"{twins} Draft Version follow".split())
    for module in (tensord, tensord.aio):
        assert all(hasattr(module, name) for name in module.__all__)


def test_the_modules_of_the_first_release_keep_their_paths():
    import importlib

    from tensord._moved import MOVED

    for old, new in MOVED.items():
        assert importlib.import_module(f"tensord.{old}").__name__ == f"tensord.{new}"
    assert tensord.direct.DIRECT_BYTES == 512 << 10
