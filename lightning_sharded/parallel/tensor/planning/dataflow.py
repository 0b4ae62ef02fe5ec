"""Finding the layers to split by how data flows between them, whatever they are called."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_sharded.modules.forwards import tensors_in
from lightning_sharded.parallel.tensor.checking.probe import (
    Call,
    given_inputs,
    made_inputs,
    run_copy,
    weightless_copy,
)
from lightning_sharded.parallel.tensor.linears.layers import is_linear, widths_of
from lightning_sharded.parallel.tensor.plan import Entry, Source, Style, join
from lightning_sharded.tensors.upstream import tree_leaves

MOST_FEEDERS = 6
NARROWEST = 1 / 4  # of its input. A tighter bottleneck costs more to send than it saves.
NOT_REACHED = "no input was found that reaches it; give the model an example_input_array"
NO_PARTNER = "data flow pairs it with no other layer"

Feeders = frozenset[str] | None  # None where data also comes from something that stays whole


def dataflow_entries(
    model: nn.Module, taken: Collection[str]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return entries for the linear layers that are not `taken`, and for the rest the reasons.

    A layer is rowwise if it reads only from layers that feed it alone. Those are colwise.
    """
    free = {path: layer for path, layer in _linears(model, "") if path not in taken}
    pairs: dict[str, frozenset[str]] = {}
    unseen = set(free)
    _trace_under(model, "", unseen, pairs)
    entries: dict[str, Entry] = {}
    for last in sorted(filter(free.__contains__, pairs), key=lambda p: -widths_of(free[p])[0]):
        firsts = sorted(pairs[last])
        if last in firsts or any(path not in free or path in entries for path in (last, *firsts)):
            continue
        if widths_of(free[last])[0] > NARROWEST * min(widths_of(free[p])[0] for p in firsts):
            entries |= dict.fromkeys(firsts, Entry(Style.COLWISE, Source.DATAFLOW))
            entries[last] = Entry(Style.ROWWISE, Source.DATAFLOW)
    reasons = {
        path: NOT_REACHED if path in unseen and len(free) > 1 else NO_PARTNER
        for path in free.keys() - entries.keys()
    }
    return {path: entries[path] for path in free if path in entries}, reasons


def _linears(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if is_linear(module):
        yield path, module
    elif not isinstance(module, nn.MultiheadAttention):
        for name, child in module.named_children():
            yield from _linears(child, join(path, name))


def _trace_under(
    module: nn.Module, path: str, unseen: set[str], pairs: dict[str, frozenset[str]]
) -> None:
    """The outermost module that runs knows most. What it does not call is tried further in."""
    if sum(inner in unseen for inner, _ in _linears(module, path)) < 2:
        return
    for call in chain(given_inputs(module), made_inputs(module)):
        if (trace := _Trace.of(module, call)) is not None:
            for last, firsts in trace.pairs().items():
                if join(path, last) in unseen:
                    pairs[join(path, last)] = frozenset(join(path, first) for first in firsts)
            unseen -= {join(path, called) for called in trace.feeders}
            break
    for name, child in module.named_children():
        _trace_under(child, join(path, name), unseen, pairs)


class _Trace:
    def __init__(self, module: nn.Module) -> None:
        self.feeders: dict[str, Feeders] = {}
        self._copy = weightless_copy(module, self._on_product)
        self._outputs: dict[Tensor, str] = {}
        self._escaped: set[str] = set()  # layers whose output meets something that stays whole
        self._known: dict[Any, Feeders] = {}
        widths = {width for _, layer in _linears(self._copy, "") for width in widths_of(layer)}
        # A norm's weight or a table with a column for each head can work on split activations.
        self._harmless = {p for p in self._copy.parameters() if p.ndim < 2} | {
            table.weight
            for table in self._copy.modules()
            if isinstance(table, nn.Embedding) and table.embedding_dim not in widths
        }

    @classmethod
    def of(cls, module: nn.Module, call: Call) -> "_Trace | None":
        try:
            call = call.copy()
            given = [t for t in tree_leaves((call.args, call.kwargs)) if isinstance(t, Tensor)]
            for main in [tensor for tensor in given if tensor.is_floating_point()][:1]:
                main.requires_grad_()
            trace = cls(module)
            result = run_copy(trace._copy, call)
        except Exception:
            return None
        # Only the main result counts. Attention weights beside it may stay split.
        for output in [tensor for tensor in tensors_in(result) if tensor.requires_grad][:1]:
            trace._escaped |= trace._feeders_of(output.grad_fn) or set()
        return trace

    def pairs(self) -> dict[str, frozenset[str]]:
        readers: dict[str, int] = {}
        for first in chain(*filter(None, self.feeders.values())):
            readers[first] = readers.get(first, 0) + 1
        return {
            last: firsts
            for last, firsts in self.feeders.items()
            if firsts and all(readers[f] == 1 and f not in self._escaped for f in firsts)
        }

    def _on_product(self, path: str, input: Tensor, output: Tensor) -> None:
        found = self._feeders_of(input.grad_fn)
        self.feeders[path] = self._merged([found, self.feeders.get(path, frozenset())])
        self._outputs[output] = path

    def _feeders_of(self, root: Any) -> Feeders:
        """The linear layers that a node of the graph depends on with no other in between."""
        pending = [] if root is None else [root]
        while pending:
            node = pending[-1]
            earlier = [n for n, _ in node.next_functions if n is not None]
            if unknown := [n for n in earlier if n not in self._known]:
                pending += unknown
                continue
            pending.pop()
            leaf = getattr(node, "variable", None)
            if leaf is None:
                self._known[node] = self._merged([self._known[n] for n in earlier])
            elif leaf in self._outputs:
                self._known[node] = frozenset([self._outputs[leaf]])
            else:
                self._known[node] = frozenset() if leaf in self._harmless else None
        return self._known.get(root)

    def _merged(self, parts: list[Feeders]) -> Feeders:
        union = frozenset().union(*filter(None, parts))
        if None in parts or len(union) > MOST_FEEDERS:
            self._escaped |= union
            return None
        return union
