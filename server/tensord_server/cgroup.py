"""How much memory this process may use."""

import os
from pathlib import Path, PurePosixPath


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group as the mount's top, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for limit in (mount / folder / file for folder in (group, *group.parents)):
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)
