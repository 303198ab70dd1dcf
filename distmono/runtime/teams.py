"""The process group of the Ray Train workers that share a fit.

Ray's `TorchConfig` makes one group of all a trainer's workers, and listens on every interface.
A stage has a group for each team, and each listens only where Ray does.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import psutil
import ray

if TYPE_CHECKING:
    import torch

Rendezvous = tuple[str, int]

_PATIENCE = timedelta(hours=2)  # for the slowest member to read its shard; Ray notices deaths


class Place(NamedTuple):
    """A worker's team, its rank there, and that team's size."""

    team: int
    rank: int
    size: int


class TeamBroken(Exception):
    """Raised when another member is lost. The fit is not at fault, and can be retried."""


@contextmanager
def join_team(
    place: Place, device: "torch.device", meeting: Callable[[Rendezvous | None], Rendezvous | None]
) -> Iterator[None]:
    """Join this worker's process group, and make it `team.current()` inside the block.

    The leader registers its address with `meeting(address)`, and members poll `meeting(None)`.
    """
    if place.size == 1:
        yield
        return
    import torch
    from torch import distributed

    from distmono.work import team

    host, listener = ray.util.get_node_ip_address(), None
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == host for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if place.rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, 0), family=family)
        meeting((host, server.getsockname()[1]))
        listener = server.detach()
    while (address := meeting(None)) is None:
        time.sleep(0.05)

    def add(values: torch.Tensor) -> None:
        with _exchanging():
            distributed.all_reduce(values)

    with _exchanging():
        store = distributed.TCPStore(
            *address, place.size, place.rank == 0, _PATIENCE, master_listen_fd=listener
        )
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, timeout=_PATIENCE, world_size=place.size, rank=place.rank, store=store
        )
    with team.using(team.Team(place.rank, place.size, add)):
        yield
    distributed.destroy_process_group()


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamBroken(str(error)) from None
