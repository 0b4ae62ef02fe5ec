"""A hand-written tensor-parallel plan, given to the strategy as data."""

from lightning.pytorch import Trainer

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

# Before, in configure_model:
#   for block in self.net.layers:
#       plan = {"w1": ColwiseParallel(), "w3": ColwiseParallel(), "w2": RowwiseParallel()}
#       parallelize_module(block.feed_forward, self.device_mesh["tensor_parallel"], plan)
#       fully_shard(block, mesh=self.device_mesh["data_parallel"])
plan = {
    "net.layers.*.feed_forward.w1": "colwise",
    "net.layers.*.feed_forward.w3": "colwise",
    "net.layers.*.feed_forward.w2": "rowwise",
}
strategy = Sharded2DStrategy(data_parallel_size=2, tensor_parallel_size=2, tp_plan=plan)

trainer = Trainer(strategy=strategy, accelerator="cpu", devices=4, max_steps=2)
trainer.fit(SmallLlama(), TextData())
trainer.print(strategy.plan)
