"""Compiles `native/`, once for each state of its sources and each release of torch."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "native"
OUTPUT = Path(__file__).parents[2] / "build" / "simulated"


def library():
    """The path of the shared library, which is built if it is missing."""
    digest = hashlib.sha256(torch.__version__.encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = OUTPUT / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        OUTPUT.mkdir(parents=True, exist_ok=True)
        root, draft = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O0", "-shared", "-fPIC"]
        options += ["-isystem", root / "include", "-isystem", sysconfig.get_path("include")]
        libraries = ["-L", root / "lib", "-lc10", "-ltorch_cpu"]
        command = ["g++", *options, SOURCES / "library.cpp", *libraries, "-o", draft]
        subprocess.run(command, check=True)
        draft.rename(path)
    return path


if __name__ == "__main__":
    library()
