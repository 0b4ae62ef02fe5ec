"""Training, saving and resuming a tiny model, and how far that ends from one device."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from lightning_sharded.cli.check.cluster import Cluster
from lightning_sharded.comm.layout import LARGEST_AUTO_DEGREE, Layout, divisors
from lightning_sharded.demos.llama import SmallLlama

STEPS = 6  # in an epoch. The last ones are steady, and so take the fastest path.
VOCABULARY, TOKENS, HEAD_WIDTH = 67, 16, 8
Result = dict[str, Tensor]  # the weights, and the validation loss


class TinyLlama(SmallLlama):
    """With SGD, since Adam would hide a gradient of the wrong scale."""

    def __init__(self, heads: int, seed: int) -> None:
        torch.manual_seed(seed)
        super().__init__(VOCABULARY, heads * HEAD_WIDTH, layers=2, heads=heads)

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.loss(batch)

    @override
    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Trials:
    """Runs of one model on one set of data, which any layout of the cluster can divide."""

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self._cluster = cluster
        degrees = [d for d in divisors(len(cluster.devices)) if d <= LARGEST_AUTO_DEGREE]
        self.layouts = [Layout(cluster.world_size // tp, tp) for tp in degrees]
        if (largest := degrees[-1]) > 1:  # One layout splits tokens, beside tp where that fits.
            cp = divisors(largest)[1]
            self.layouts.append(Layout(cluster.world_size // largest, largest // cp, cp=cp))
        self._heads = math.lcm(4, *degrees)
        self._global_batch = 2 * cluster.world_size
        shape = STEPS * self._global_batch, TOKENS + 1
        self._data = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
        self._expected = self._on_one_device(device)

    def _on_one_device(self, device: torch.device) -> list[Result]:
        """After each of two epochs, in a plain torch loop."""
        model, data, results = TinyLlama(self._heads, seed=0).to(device), self._data.to(device), []
        optimizer = model.configure_optimizers()
        for _ in range(2):
            for batch in data.split(self._global_batch):
                optimizer.zero_grad()
                model.loss(batch).backward()
                optimizer.step()
            results.append(_result(model, model.loss(data)))
        return results

    def train(self, layout: Layout, engine: str, path: Path) -> float:
        """Train an epoch, save to `path`, and return the largest difference. A collective."""
        return self._fit(layout, engine, TinyLlama(self._heads, seed=0), None, path)

    def resume(self, layout: Layout, engine: str, path: Path) -> float:
        """Train the second epoch from `path`, and return the largest difference. A collective."""
        return self._fit(layout, engine, TinyLlama(self._heads, seed=1), path, None)

    def _fit(
        self,
        layout: Layout,
        engine: str,
        model: TinyLlama,
        source: Path | None,
        target: Path | None,
    ) -> float:
        epochs, path = (2, source) if source else (1, target)
        assert path is not None
        # In that folder, SLURM's requeue finds no checkpoint of the user's to resume.
        trainer = self._cluster.trainer(
            layout.tp, engine, layout.cp, max_epochs=epochs, default_root_dir=path.parent
        )
        ranks = trainer.distributed_sampler_kwargs
        assert ranks is not None
        data: Any = self._data
        sampler: DistributedSampler[Tensor] = DistributedSampler(data, shuffle=False, **ranks)
        loader = DataLoader(data, self._global_batch // ranks["num_replicas"], sampler=sampler)
        trainer.fit(model, loader, loader, ckpt_path=source)
        if target is not None:
            trainer.save_checkpoint(target)
        plan = trainer.strategy.plan  # type: ignore[attr-defined]
        if layout.tp * layout.cp > 1 and "net.layers.0.attention.wq" not in plan.styles:
            raise RuntimeError(f"The attention was not split:\n{plan}")
        found = _result(model, trainer.callback_metrics["val_loss"])
        trainer.strategy.barrier()
        expected = self._expected[epochs - 1]
        differences = torch.stack([(found[key] - expected[key]).abs().max() for key in expected])
        return differences.max().nan_to_num(math.inf).item()


def _result(model: TinyLlama, loss: Tensor) -> Result:
    tensors = {"val_loss": loss, **model.state_dict()}
    return {key: torch.empty(value.shape).copy_(value.detach()) for key, value in tensors.items()}
