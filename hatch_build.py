"""Compiles the delta codec into the package. With no compiler, the package is built without it."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "client/tensord/_common/kernels.c"
LIBRARY = "tensord/_common/libkernels.so"
FLAGS = "-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden"


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install imports from the source tree. A running server may have the old file
        # mapped, so the new one takes its name and not its place.
        is_editable, in_tree = version == "editable", Path(self.root, "client", LIBRARY)
        self._folder = tempfile.TemporaryDirectory(dir=in_tree.parent if is_editable else None)
        built = Path(self._folder.name, "libkernels.so")
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *FLAGS, "-o", built, Path(self.root, SOURCE)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"tensord is built without its compiled codec: {error}")
            return
        if is_editable:
            built.replace(in_tree)
        else:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(built)] = LIBRARY
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
