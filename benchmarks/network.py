"""Two network namespaces with a slow link between them. Needs root and iproute2; a delay, vde2."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
import time
from pathlib import Path

ADDRESSES = ("10.232.0.1", "10.232.0.2")
CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_nodes(delay_ms=0, bytes_per_second=None):
    """Gives the function by which a rank moves to its node. Both limits are for each direction."""
    names = [f"sharded{os.getpid()}n{node}" for node in range(2)]

    def enter():
        node = 2 * int(os.environ["RANK"]) // int(os.environ["WORLD_SIZE"])
        with open(f"/run/netns/{names[node]}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(f"Cannot enter {names[node]}.")
        os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME=names[node])

    with contextlib.ExitStack() as stack:
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")

        def start(*command, until):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            while not all(path.exists() for path in until):
                if process.poll() is not None:
                    raise OSError(f"{command[0]} ended with {process.returncode}.")
                time.sleep(0.1)

        first, second = (Path("/sys/class/net", name) for name in names)
        if delay_ms:
            sockets = [first, hub / "ctl"]
            start("vde_switch", "--hub", "--tap", names[0], "--sock", hub, until=sockets)
            wire = f"{hub}:tap://{names[1]}"
            start("wirefilter", "-v", wire, "-d", str(delay_ms), until=[second])
        else:
            _ip("link", "add", "name", names[0], "type", "veth", "peer", "name", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
            _ip("link", "set", name, "netns", name)
            _ip("-n", name, "address", "add", f"{address}/24", "dev", name)
            for device in ("lo", name):
                _ip("-n", name, "link", "set", device, "up")
            if bytes_per_second:  # The bucket is small, so an idle link saves up next to nothing.
                limit = ["rate", f"{int(bytes_per_second)}bps", "burst", "80kb", "limit", "100mb"]
                queue = ["qdisc", "add", "dev", name, "root", "tbf", *limit]
                subprocess.run(["tc", "-n", name, *queue], check=True)
        yield enter
