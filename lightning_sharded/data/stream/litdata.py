"""LitData's `StreamingDataset`. A part is what LitData gives one rank of a job of some size.

That size stays until the pass ends, and each part resumes from LitData's own state. Its own way of
changing the size repeats or skips samples, since it rounds the position to a batch or a chunk.
"""

import copy
import zlib
from typing import Any

from typing_extensions import override

from lightning_sharded.comm.mesh import Axis
from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.sources import Opened, Plan, Source


class LitDataSource(Source):
    """Reads copies of the user's dataset."""

    is_divisible, divides_itself, keeps_state = True, True, False

    def __init__(self, dataset: Any, ranks: Axis) -> None:
        super().__init__(dataset)
        self._rank, self._ranks = ranks.rank, ranks.size
        self._state: dict[str, Any] = {}

    @override
    def identity(self) -> int:
        chunks = self.dataset.subsampled_files, self.dataset.region_of_interest
        return zlib.crc32(repr(chunks).encode())

    @override
    def plan(self, epoch: int, readers: int, batch_size: int) -> Plan:
        return {"epoch": epoch + 1, "shares": readers, "batch_size": batch_size}

    @override
    def take_up(self, plan: Plan) -> None:
        pass

    @override
    def parts(self, plan: Plan) -> list[str]:
        # A worker may not call `state_dict`, so it gets one from here to fill in.
        self._state = self._share(0, plan).state_dict(0, 1, plan["batch_size"])
        data = self.identity()
        return [f"{share} of {data}" for share in range(plan["shares"])]

    def _share(self, number: int, plan: Plan) -> Any:
        share = copy.copy(self.dataset)
        share.reset()
        share.item_loader = copy.deepcopy(share.item_loader)
        share.drop_last, share.current_epoch = False, plan["epoch"]
        share.set_batch_size(plan["batch_size"])
        upstream.set_litdata_ranks(share, number, plan["shares"])
        return share

    @override
    def sizes(self, plan: Plan) -> list[int]:
        return upstream.sizes_of_litdata_shares(self._share(0, plan))

    @override
    def open(self, part: str | None, plan: Plan, index: int, state: Any) -> Opened:
        if part is None:  # The ranks have different datasets.
            return Opened(
                iter(self._share(self._rank, plan | {"shares": self._ranks})), lambda: None
            )
        share = self._share(int(part.split()[0]), plan)
        if state is not None:
            share.load_state_dict(self._state | {"num_samples_yielded": index})
        # The count of samples is all the state that it needs.
        return Opened(iter(share), lambda: True)
