"""A server that signals a process at one step of its work, once a file says so.

The file has the step, which is a method and "before" or "after"; a process id; and a signal.
"""

import functools
import json
import os
import time
from pathlib import Path

from tensord_server.cli import main
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.drafts.chair import Chair
from tensord_server.cluster.drafts.guest import Guest
from tensord_server.cluster.handlers import Handlers
from tensord_server.cluster.publisher import Publisher

METHODS = {
    Guest: ["put", "finish"],
    Chair: ["put", "_seal_all"],
    Publisher: ["seal_shard", "publish_shards"],
    Commits: ["commit"],
    Handlers: ["hold", "refer", "describe", "digests", "pull_deltas", "pull"],
}


def reach(path, step):
    try:
        wanted, pid, how = json.loads(path.read_text())
        if wanted != step:
            return
        path.unlink()
    except FileNotFoundError:
        return
    os.kill(pid, how)
    time.sleep(0.05)  # A signal takes a moment to stop every thread.


def run(path):
    def wrapped(name, method):
        @functools.wraps(method)
        def call(*arguments, **options):
            reach(Path(path), f"before {name}")
            result = method(*arguments, **options)
            reach(Path(path), f"after {name}")
            return result

        return call

    for kind, names in METHODS.items():
        for name in names:
            setattr(kind, name, wrapped(name, getattr(kind, name)))
    main()
