"""torchmetrics objects, which must span the data-parallel ranks and count each sample once."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_sharded.runtime.syncs import Syncs


class _MetricSync:
    """A `dist_sync_fn` that survives `clone()`, which `process_group` does not."""

    def __init__(self, syncs: Syncs) -> None:
        self._syncs = syncs

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        return self._syncs.gather_metric_state(tensor, group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_MetricSync":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def all_metrics() -> list[Metric]:
    """Return the process's metrics. It looks at every object, since torchmetrics has no list."""
    # `gc.freeze()` hides the objects that exist by then. Freezing again would take in all later
    # ones too, and no model among those could ever be freed.
    gc.unfreeze()
    # `isinstance` would wake lazy objects, and `issubclass` is slow for an abstract class.
    metrics = [each for each in gc.get_objects() if type.__subclasscheck__(Metric, type(each))]
    return [metric for metric in metrics if "dist_sync_fn" in vars(metric)]


def sync_metrics_over_data(owners: list[Any], syncs: Syncs) -> list[Metric]:
    """Point the metrics of the model, of callbacks and in their plain containers at our gather.

    Returns all the metrics that it has found.
    """
    pending, seen, metrics = list(owners), set(), []
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Metric):
            metrics.append(value)
            if isinstance(value.dist_sync_fn, _MetricSync | None):
                value.dist_sync_fn = _MetricSync(syncs)
        if isinstance(value, nn.Module) or any(value is owner for owner in owners):
            children = vars(value).values()
        else:
            children = value.values() if isinstance(value, dict) else value
        for child in children:
            if isinstance(child, nn.Module) or (isinstance(child, dict | list | tuple) and child):
                pending.append(child)
            elif isinstance(value, list | tuple):
                break  # A list of other things may be a whole dataset.
    return metrics


@contextlib.contextmanager
def ignoring_updates(metrics: Iterable[Metric]) -> Iterator[None]:
    """Return a context in which these metrics keep their states, as a repeated batch needs."""
    with contextlib.ExitStack() as stack:
        for metric in metrics:
            attributes = vars(metric)
            stack.callback(attributes.pop, "forward")
            stack.callback(attributes.__setitem__, "update", metric.update)
            update, forward = metric.update, metric.forward
            attributes["update"] = partial(_on_a_copy, metric, update, update)
            attributes["forward"] = partial(_on_a_copy, metric, update, forward)
        yield


def _on_a_copy(
    metric: Metric, update: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    attributes, state = vars(metric), metric.metric_state
    earlier = state | {"update": metric.update}
    copies = {
        name: each.clone() if isinstance(each, Tensor) else list(each)
        for name, each in state.items()
    }
    attributes.update(copies, update=update)  # `forward` calls `update`, and needs its effect.
    try:
        return method(*args, **kwargs)
    finally:
        attributes.update(earlier)
