"""How much memory this process may use."""

import os
import re
from pathlib import Path, PurePosixPath

_MEMBERSHIP = re.compile(r"^\d+:([^:\n]*):(.*)$", re.MULTILINE)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for controllers, path in _MEMBERSHIP.findall(_read(root / "proc/self/cgroup")):
        if not controllers:
            mount, file = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group as the mount's top, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for limit in (mount / folder / file for folder in (group, *group.parents)):
            if (text := _read(limit).strip()).isdecimal():
                limits.append(int(text))
    return min(limits)


def _read(path: Path) -> str:
    """Empty if the file is absent, or hidden by a sandbox."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
