"""Keeps the modules of the first release importable under their old paths, as old pickles need."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = {
    "_common": "addresses chunks cuda direct dtypes frames mapping parallel places sizes strings "
    "threads",
    "_convert": "payloads torch_arrays torch_cuda values",
}
_TRANSPORTS = "base cancel direct_lane fork_gate link local remote"
MOVED = {
    **{name: f"{home}.{name}" for home, names in _PACKAGES.items() for name in names.split()},
    **{f"transports.{name}": f"_transport.{name}" for name in _TRANSPORTS.split()},
    "requests": "_requests",
    "stamps": "_common.revision_table",
    "transports": "_transport",
    "transports.cards": "_gpu.windows",
    "transports.recent": "_shared.fetch_cache",
    "transports.session": "_shared.session",
}


class Finder:
    """Both the finder and the loader of those paths."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        is_moved = package == "tensord" and rest in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("tensord.")]
        sys.modules[module.__name__] = importlib.import_module(f"tensord.{new}")
