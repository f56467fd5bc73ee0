"""Starts the tests' servers and scripts by forking a process that has done their imports.

Importing takes one to six seconds, and the tests start hundreds of processes. A forked one runs and
ends as an ordinary one does. Tests of imports and of start-up use `subprocess` itself.
"""

import atexit
import functools
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import types


class Forked(subprocess.Popen):
    """As `python -c SOURCE ARGUMENTS`, with the `modules` imported already."""

    def __init__(self, modules, source, arguments, **pipes):
        self._server = _forkserver(modules)
        super().__init__([source, *map(str, arguments)], **pipes)

    def _execute_child(self, args, *others):
        ends = others[9:15]  # Both ends of stdin, stdout and stderr, or -1 for no pipe.
        streams = [own if end < 0 else end for own, end in enumerate((ends[0], ends[3], ends[5]))]
        self._status, theirs = socket.socketpair()
        with theirs:
            request = json.dumps([args, dict(os.environ), os.getcwd()]).encode()
            socket.send_fds(self._server, [request], [theirs.fileno(), *streams])
        self._close_pipe_fds(*ends)
        self.pid = self._read()

    def _read(self):
        return int(self._status.recv(16, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._status.settimeout(timeout)
            try:
                self.returncode = self._read()
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._status.close()
        return self.returncode

    def poll(self):
        try:
            return self.wait(0)
        except subprocess.TimeoutExpired:
            return None

    def __del__(self):
        if hasattr(self, "_status"):
            self._status.close()


@functools.cache
def _forkserver(modules):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, *modules]
        environment = {"GRPC_VERBOSITY": "NONE", **os.environ}
        process = subprocess.Popen(command, stdin=theirs, env=environment)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _serve():
    """Returns only in a child, with its source and arguments."""
    with socket.socket(fileno=os.dup(0)) as requests:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    status, *streams = descriptors
    if pid := os.fork():  # This one stays to report how the child ends.
        for descriptor in streams:
            os.close(descriptor)
        try:
            os.write(status, b"%16d" % pid)
            os.write(status, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    for own, descriptor in enumerate(streams):
        os.dup2(descriptor, own)
    for descriptor in descriptors:
        os.close(descriptor)
    arguments, environment, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


if __name__ == "__main__":
    sys.path[0] = ""
    for module in sys.argv[1:]:
        importlib.import_module(module)
    source, *sys.argv[1:] = _serve()
    sys.argv[0] = "-c"
    sys.stdin = open(0, closefd=False)  # noqa: SIM115  The old ones remember what they were.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.modules["__launcher__"] = sys.modules["__main__"]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(source, "<string>", "exec"), vars(main))
