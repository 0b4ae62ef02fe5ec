"""Two network namespaces with a slow link between them. Needs root, iproute2 and vde2."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

ADDRESSES = ("10.232.0.1", "10.232.0.2")
CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_nodes(delay_ms):
    """Gives the function by which a rank moves to its node. The delay is for each direction."""
    names = [f"sharded{os.getpid()}n{node}" for node in range(2)]
    plugs = [["vde_plug", f"tap://{name}"] for name in names]
    pipe = ["dpipe", *plugs[0], "=", "wirefilter", "-d", str(delay_ms), "=", *plugs[1]]

    def enter():
        node = 2 * int(os.environ["RANK"]) // int(os.environ["WORLD_SIZE"])
        with open(f"/run/netns/{names[node]}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(f"Cannot enter {names[node]}.")
        os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME=names[node])

    with contextlib.ExitStack() as stack:
        wire = stack.enter_context(subprocess.Popen(pipe, process_group=0))
        stack.callback(os.killpg, wire.pid, signal.SIGKILL)
        while wire.poll() is None and not all(Path("/sys/class/net", n).exists() for n in names):
            time.sleep(0.1)
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
            _ip("link", "set", name, "netns", name)
            _ip("-n", name, "address", "add", f"{address}/24", "dev", name)
            for device in ("lo", name):
                _ip("-n", name, "link", "set", device, "up")
        yield enter
