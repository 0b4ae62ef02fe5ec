"""Runs the tests of private names, and `lightning-sharded check`, on other releases of torch."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def passes_on(release):
    """That release goes in a folder of its own, ahead of this environment's."""
    with tempfile.TemporaryDirectory() as folder:
        install = ["uv", "pip", "install", "--quiet", "--no-cache", "--native-tls"]
        options = ["--python", sys.executable, "--target", folder, f"torch=={release}.*"]
        subprocess.run([sys.executable, "-m", *install, *options], check=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
        commands = (
            ["-c", f"import torch; assert torch.__version__.startswith('{release}.')"],
            ["-m", "pytest", "-q", *sorted(ROOT.glob("tests/*/test_upstream.py"))],
            ["-m", "lightning_sharded.cli", "check", "--dir", folder],
        )
        results = [
            subprocess.run([sys.executable, *each], env=environment, cwd=ROOT) for each in commands
        ]
    return not any(result.returncode for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+", help="such as 2.12")
    failed = [release for release in parser.parse_args().releases if not passes_on(release)]
    sys.exit(f"Failed on torch {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
