"""What connecting the ranks needs of a host: enough open files, and the right interface."""

import contextlib
import os
import resource
import socket
from collections.abc import Iterator

# gloo links each pair of a group's ranks. Up to four groups, and the store, span the world.
SOCKETS_PER_RANK = 5
OTHER_FILES = 512


@contextlib.contextmanager
def connecting(world_size: int) -> Iterator[None]:
    """Surround the making of process groups. It raises the soft limit of open files if need be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = len(os.listdir("/dev/fd")) + SOCKETS_PER_RANK * world_size + OTHER_FILES
    if 0 <= soft < wanted:  # No limit is a negative one.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        given = os.environ.get("GLOO_SOCKET_IFNAME", "not set")
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        raise RuntimeError(
            f"The ranks could not connect over gloo, which they use also on GPUs: {error}\n"
            "Unless another rank has failed, set GLOO_SOCKET_IFNAME to the network interface that "
            f"reaches the other nodes. It is {given}, and "
            f"{socket.gethostname()} has {interfaces}. gloo ignores NCCL_SOCKET_IFNAME. Each rank "
            f"also needs up to {wanted} open files, which `ulimit -Hn` must allow."
        ) from error
