"""A fork server, through which the processes of Ray's tests share their imports.

Those tests start hundreds of processes, and each would spend up to ten seconds importing torch and
Ray. Here they are forked from a template that has imported them, and then run their own programs
with their own arguments, environment and streams. Ray reads its settings from the environment as it
is imported, so there is a template for each combination of the variables that were read. The other
libraries are imported once, in the environment that pytest started with.

sitecustomize.py sends the requests. The server ends when its standard input closes.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

LIBRARIES = """
    aiohttp.web fastapi fsspec grpc h5py matplotlib.figure numba pandas pyamg pyarrow.dataset
    pyarrow.parquet requests rich.progress scipy.sparse.linalg torch typer uvicorn
"""
RAY = """
    ray.serve ray.serve._private.replica ray.train ray.train.torch ray.dashboard.agent
    ray.train.v2._internal.execution.controller.controller
    distmono.job.stages distmono.runtime.runner distmono.serving.application
"""


def load(modules):
    """Import them, and return the variables that they looked up, with the values they found."""
    settings, look_up = {}, type(os.environ).__getitem__

    def noting(environment, name):
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # as those take them all
            settings.setdefault(name, before.get(name))
        return look_up(environment, name)

    before = dict(os.environ)
    gc.disable()
    with mock.patch.object(type(os.environ), "__getitem__", noting):
        for module in modules.split():
            importlib.import_module(module)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    own = {name: value for name, value in os.environ.items() if before.get(name) != value}
    # HOME and PATH only lead to users' configuration files and fonts.
    names = {name for name in settings if isinstance(name, str)} - {"HOME", "PATH", *own}
    return {name: settings[name] for name in names}, own


def requests(inbox):
    """Each request with its file descriptors, which are closed when the next is asked for."""
    while select.select([inbox, sys.stdin], [], [])[0] == [inbox]:
        message, descriptors, *_ = socket.recv_fds(inbox, 1 << 20, 4)
        if not message:
            break
        yield json.loads(message), descriptors
        close(descriptors)
    os._exit(0)


def close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)


def dispatch(inbox):
    """Pass each request to a template that suits it. This returns only in a new template."""
    templates = []
    for request, descriptors in requests(inbox):
        environment = request["environment"]
        for settings, outbox in templates:  # noqa: B007
            if all(environment.get(name) == value for name, value in settings.items()):
                break
        else:
            outbox, own = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if not os.fork():
                close(descriptors)
                set_environment(environment)
                return own
            own.close()
            templates.append((json.loads(outbox.recv(1 << 20)), outbox))
        socket.send_fds(outbox, [json.dumps(request).encode()], descriptors)


def fork(inbox, folder):
    """Start a process for each request. This returns only in that process, with its request."""
    for request, (*streams, line) in requests(inbox):
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():
            close(streams)
            supervise(pid, line, folder / f"{request['stand_in']}-{pid}")
        os.setsid()  # Ray ends a worker's whole process group.
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        close([*streams, line])
        return request


def supervise(pid, line, record):
    """Tell the stand-in the process's id and then its status. End the process if it goes first."""
    try:
        record.touch()
        os.write(line, b"%d" % pid)
        select.select([line, os.pidfd_open(pid)], [], [])
    finally:
        try:
            os.kill(pid, signal.SIGKILL)
            record.unlink()
            os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def main(folder, inbox):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nothing need wait for a child
    path = list(sys.path)
    if sys.stdin in select.select([inbox, sys.stdin], [], [])[0]:  # No test has needed Ray.
        return
    _, own = load(LIBRARIES)
    with socket.socket(fileno=inbox) as first, dispatch(first) as inbox:
        settings, more = load(RAY)
        inbox.send(json.dumps(settings).encode())
        request = fork(inbox, folder)
    set_environment(own | more | request["environment"])
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    os.chdir(request["folder"])
    sys.stdout.reconfigure(line_buffering=True)
    program, *sys.argv[1:] = request["arguments"]
    first = os.getcwd() if program == "-m" else os.path.dirname(program)
    sys.path[:] = [*(one for one in sys.path if one not in path), first, *request["path"]]
    if program == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
