"""Loggers that upload checkpoints, as W&B's and MLflow's do with `log_model`.

Lightning's loggers take the paths that a `ModelCheckpoint` knows, and silently pass over each one
that is not a local file when they look.
"""

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.comm.agreement import first_rank_where
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.loading import LIGHTNINGS
from lightning_sharded.integrations.trainer.savers import folders_saved_to, savers_of


def needs_each_save_at_once(trainer: Trainer, store: CheckpointStore, mesh: Mesh) -> bool:
    """Whether a checkpoint is linked or read as soon as its save returns. All ranks call it."""
    if any(getattr(each, "save_last", None) == "link" for each in trainer.checkpoint_callbacks):
        return True
    if not store.async_save:
        return False
    readers = [logger for logger in trainer.loggers if _reads_each_save(logger, trainer)]
    if readers:
        rank_zero_info(
            f"{type(readers[0]).__name__} may read each checkpoint as soon as it is saved, so "
            "saves block in spite of async_save=True."
        )
    # Some programs give a logger to the first rank alone.
    return first_rank_where(bool(readers), mesh.world.control) is not None


def _reads_each_save(logger: Logger, trainer: Trainer) -> bool:
    savers = savers_of(trainer)
    if not type(logger).after_save_checkpoint.__module__.startswith(LIGHTNINGS):
        return bool(savers)  # Nothing tells what another library's hook does.
    # Otherwise `log_model=True` uploads at the end of the run, when all saves are done.
    log_model = upstream.log_model_of(logger)
    return bool(log_model) and any(log_model == "all" or s.save_top_k == -1 for s in savers)


def warn_of_folders(trainer: Trainer, store: CheckpointStore) -> None:
    """Warn if a logger is asked to upload checkpoints that will be folders."""
    for logger in filter(upstream.log_model_of, trainer.loggers):
        for folder in filter(store.writes_folder, folders_saved_to(trainer)):
            rank_zero_warn(
                f"{type(logger).__name__} has log_model set, but will upload no checkpoint from "
                f"{folder}: each is a folder there, and Lightning uploads only local files. Give "
                "ModelCheckpoint a dirpath on a file system, and leave out single_file=False. "
                "Or set log_model=False."
            )


def finish_saves_after_error(trainer: Trainer, store: CheckpointStore) -> None:
    """MLflow uploads after an error too, and before the strategy's teardown waits for the saves."""
    if store.async_save and any(map(upstream.log_model_of, trainer.loggers)):
        try:
            store.teardown()
        except Exception as error:  # To raise it would keep the loggers from ending their runs.
            rank_zero_warn(f"The last save in the background has failed too: {error}")
