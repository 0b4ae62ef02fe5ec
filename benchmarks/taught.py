"""What a user of ModelParallelStrategy writes. It imports nothing of ours."""

from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

COLWISE = ("wq", "wk", "wv", "w1", "w3", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
COLWISE += ("fc1",)
ROWWISE = ("wo", "w2", "o_proj", "down_proj", "fc2")


class Taught:
    """As Lightning's guide to 2D parallelism teaches: stock styles, then fully_shard.

    It is a mixin for a LightningModule with a `net`, and a `blocks()` that lists the net's blocks.
    """

    mesh = None

    def configure_model(self):
        if self.mesh is None:  # Each Trainer call comes here.
            self.parallelize(self.device_mesh)

    def parallelize(self, mesh):
        self.mesh = mesh
        tp, dp = mesh["tensor_parallel"], mesh["data_parallel"]
        if tp.size() > 1:
            self.split(tp)
        if dp.size() > 1:
            self.shard(dp)
        return self.net

    def split(self, tp):
        styles = dict.fromkeys(COLWISE, ColwiseParallel) | dict.fromkeys(ROWWISE, RowwiseParallel)
        for name, layer in list(self.net.named_modules()):
            if style := styles.get(name.rpartition(".")[2]):
                parts = [layer]
                if hasattr(layer, "base_layer"):
                    adapter = layer.lora_B if style is ColwiseParallel else layer.lora_A
                    parts = [layer.base_layer, adapter["default"]]
                for part in parts:
                    parallelize_module(part, tp, style())

    def shard(self, dp):
        blocks = self.blocks()
        for block in blocks:
            fully_shard(block, mesh=dp, reshard_after_forward=block is not blocks[-1])
        fully_shard(self.net, mesh=dp)
