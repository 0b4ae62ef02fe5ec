"""An embedding of which each rank holds some rows."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.layers.region import reduce_from_peers
from lightning_sharded.tensors.cuts import Cut


def embedding_rowwise(layer: nn.Embedding, peers: Peers, forward: Any, input: Tensor) -> Any:
    """Look the ids up in this rank's rows, and sum over the peers. `forward` is the original."""
    if len(layer.weight) == layer.num_embeddings:  # as after pruning
        return forward(input)
    if type(layer).forward is nn.Embedding.forward:
        return _look_up(layer, peers, input)
    with _SplitLookUp(layer, peers):  # Its own code may scale the rows, or change the ids.
        return forward(input)


class _SplitLookUp(TorchFunctionMode):
    def __init__(self, layer: nn.Embedding, peers: Peers) -> None:
        self._layer, self._peers = layer, peers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._layer.weight:
            return _look_up(self._layer, self._peers, args[0])
        return func(*args, **(kwargs or {}))


def _look_up(layer: nn.Embedding, peers: Peers, ids: Tensor) -> Tensor:
    size, padding = layer.num_embeddings, layer.padding_idx
    ((start, rows),) = Cut(0, (size,)).spans(peers.rank, peers.size)
    index = ids - start
    # An id outside the whole vocabulary stays in, so that it fails as it does on one device.
    elsewhere = ((index < 0) | (index >= rows)) & (ids >= 0) & (ids < size)
    own_padding = padding - start if padding is not None and 0 <= padding - start < rows else None
    found = F.embedding(index.masked_fill(elsewhere, 0), layer.weight, own_padding)
    return reduce_from_peers(found.masked_fill(elsewhere.unsqueeze(-1), 0), peers)
