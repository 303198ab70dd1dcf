"""Have fork_server.py run this process's program, if Ray's or distmono's, and stand in for it.

Python imports this file as it starts, wherever its folder is on PYTHONPATH. The stand-in passes on
its signals, ends as the program does, and takes the program with it if it is killed.
"""

import json
import os
import signal
import socket
import sys


def is_forked(arguments):
    if arguments[:1] == ["-m"]:
        return arguments[1] in ("distmono", "ray.util.client.server")
    script = "".join(arguments[:1])
    return "/site-packages/ray/" in script or script.endswith(("/ray", "/serve", "/distmono"))


def stand_in(folder, arguments):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    request = {"arguments": arguments, "environment": dict(os.environ)}
    request |= {"folder": os.getcwd(), "path": sys.path, "stand_in": os.getpid()}
    with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.connect(f"{folder}/socket")
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, theirs.fileno()])
    pid = int(ours.recv(32))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(ours.recv(32))
    os._exit(status if status >= 0 else 128 - status)


_arguments = sys.orig_argv[1 + (sys.orig_argv[1:2] == ["-u"]) :]
if (_folder := os.environ.get("DISTMONO_TEST_FORKS")) and is_forked(_arguments):
    stand_in(_folder, _arguments)
