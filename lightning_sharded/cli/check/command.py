"""The arguments of `check`, the order of its parts, and what it prints."""

import argparse
import importlib.metadata
import logging
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_sharded.cli.check.cluster import TIMEOUT, Cluster
from lightning_sharded.cli.check.links import link_rows, measure_speeds
from lightning_sharded.cli.check.trial import Trials
from lightning_sharded.comm.agreement import gather_objects, is_lost_connection, share_errors
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import name_ranks
from lightning_sharded.parallel.tensor.checking.conditions import full_precision
from lightning_sharded.sharding.backends.choice import ENGINES

TOLERANCE = 1e-5
LIBRARIES = ("lightning_sharded", "torch", "lightning", "deepspeed")


def run(arguments: list[str]) -> None:
    """Run `check` with the rest of the command line. Rank 0 exits with 1 if anything fails."""
    parser = argparse.ArgumentParser(
        "lightning-sharded check",
        description="Train, save and resume a tiny model on each layout and engine, and compare "
        "with one device. For several nodes, start it with torchrun or srun.",
    )
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="ranks on each node (default: one for each GPU, or 4 on one GPU or the CPU)",
    )
    parser.add_argument(
        "--accelerator",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        type=str.lower,
        help="where the ranks run (default: auto, which is cuda if there is a GPU)",
    )
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path(),
        help="a folder that all nodes share, for temporary checkpoints (default: this one)",
    )
    parser.add_argument(
        "--out", type=Path, help="write the measured speeds to this file, for `plan --speeds`"
    )
    options = parser.parse_args(arguments)
    if options.out is not None and (options.out.is_dir() or not options.out.parent.is_dir()):
        parser.error(f"--out {options.out} is not a file in a folder that exists.")
    if options.devices is not None and options.devices < 1:
        parser.error(f"--devices {options.devices} is not a number of ranks. Use 1 or more.")
    if not options.dir.is_dir():
        parser.error(f"--dir {options.dir} is not a folder.")
    try:
        cluster = Cluster.found(options.accelerator, options.devices)
    except ValueError as error:
        parser.error(str(error))
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        if not check(cluster, options.dir, options.out):
            sys.exit(1)


def check(cluster: Cluster, folder: Path, out: Path | None = None) -> bool:
    """Start the ranks, run all parts and print the report. Returns False on rank 0 if one fails."""
    trainer = cluster.trainer()
    strategy = trainer.strategy

    def on_each_rank() -> bool:
        trainer.accelerator.setup_device(strategy.root_device)
        strategy.setup_distributed()  # type: ignore[attr-defined]
        by_node = Layout(cluster.nodes, len(cluster.devices))
        mesh = Mesh(by_node, strategy.root_device, TIMEOUT)
        with full_precision():
            return _Report(cluster, mesh).run(folder, out) or mesh.world.rank > 0

    assert strategy.launcher is not None
    return bool(strategy.launcher.launch(on_each_rank, trainer=trainer))


class _Report:
    """Each row is printed when it is known, so that a hang shows where it is."""

    def __init__(self, cluster: Cluster, mesh: Mesh) -> None:
        self._cluster, self._mesh, self._world = cluster, mesh, mesh.world.control
        self._failures: list[str] = []

    def run(self, parent: Path, out: Path | None) -> bool:
        self._describe_ranks()
        self._print("")
        self._row(["Link", "Ranks", "Latency", "Bandwidth"])
        speeds = measure_speeds(self._mesh)
        for row in link_rows(self._mesh, speeds):
            self._row(row)
        is_first = self._mesh.world.rank == 0
        if out is not None:
            share_errors(lambda: speeds.save(out) if is_first else None, self._world)
            self._print(f"Wrote these speeds to {out}, for `lightning-sharded plan --speeds`.")
        make = partial(tempfile.mkdtemp, prefix="sharded-check-", dir=parent.resolve())
        own = share_errors(lambda: make() if is_first else "", self._world)
        try:
            self._try_all(Path(gather_objects(own, self._world)[0]))
        finally:
            if is_first:
                shutil.rmtree(own, ignore_errors=True)
        passed = f"Passed: weights and losses are within {TOLERANCE:.0e} of one device's."
        self._print("", *(self._failures or [passed]))
        gather_objects(None, self._world)  # A rank that ends first would close the others' links.
        return not self._failures

    def _describe_ranks(self) -> None:
        """Nodes that differ get a line each."""
        cluster, device = self._cluster, self._mesh.device
        shared = device.type != "cpu" and len(set(cluster.devices)) < len(cluster.devices)
        self._print(
            f"{cluster.world_size} ranks on {cluster.nodes} node(s), over {dist.get_backend()}."
            + " Ranks share a device, so the speeds say little." * shared
        )
        descriptions = gather_objects(_describe(device), self._world)
        for description in dict.fromkeys(descriptions):
            ranks = [rank for rank, own in enumerate(descriptions) if own == description]
            who = "All ranks" if len(ranks) == len(descriptions) else name_ranks(ranks).capitalize()
            self._print(f"{who}: {description}")

    def _try_all(self, folder: Path) -> None:
        trials = Trials(self._cluster, self._mesh.device)
        engines = [engine for engine in ENGINES if self._is_installed(engine)]
        self._print("")
        self._row(["Layout and engine", "Train and save", "Resume", "From"])
        earlier = None  # the last that was saved, so that each resume changes layout or engine
        for layout in trials.layouts:
            for engine in engines:
                name = f"{layout} {engine}"
                trained = self._outcome(name, partial(trials.train, layout, engine, folder / name))
                source = earlier or name
                resumed = self._outcome(
                    name, partial(trials.resume, layout, engine, folder / source)
                )
                self._row([name, trained, resumed, source])
                earlier = name if trained.startswith("ok") else earlier

    def _is_installed(self, engine: str) -> bool:
        try:
            share_errors(ENGINES[engine].require_installed, self._world)
        except ImportError as error:
            self._print("", f"Left out: {error}")
            return False
        return True

    def _outcome(self, name: str, trial: Callable[[], float]) -> str:
        difference, failure = 0.0, None
        try:
            difference = trial()
        except Exception as error:
            if is_lost_connection(error):
                raise
            failure = f"{type(error).__name__}: {error}"
            # If this rank failed alone, the others time out before the report gets its turn.
            print(f"Rank {self._mesh.world.rank}, {name}: {failure}", file=sys.stderr)
        differences, failures = zip(
            *gather_objects((difference, failure), self._world), strict=True
        )
        if any(failures):
            rank = next(rank for rank, failure in enumerate(failures) if failure)
            self._failures.append(f"FAILED: {name}, on rank {rank}: {failures[rank]}")
            return "ERROR"
        if (largest := max(differences)) > TOLERANCE:
            self._failures.append(f"FAILED: {name} is {largest:.0e} from one device.")
            return f"WRONG ({largest:.0e})"
        return f"ok ({largest:.0e})"

    def _row(self, cells: Sequence[str]) -> None:
        first, *others = cells
        self._print("".join([f"{first:<27}", *(f"{cell:<19}" for cell in others)]).rstrip())

    def _print(self, *lines: str) -> None:
        if self._mesh.world.rank == 0:
            print(*lines, sep="\n", flush=True)


def _describe(device: torch.device) -> str:
    parts = [f"Python {platform.python_version()}", *map(_version, LIBRARIES)]
    if device.type != "cuda":
        return ", ".join([*parts, f"{device.type} ({platform.machine()})"])
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(
        [*parts, f"CUDA {torch.version.cuda}", f"NCCL {nccl}", torch.cuda.get_device_name(device)]
    )


def _version(library: str) -> str:
    try:
        return f"{library} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {library}"
