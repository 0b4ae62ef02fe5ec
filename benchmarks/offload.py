"""The longest sequence that fits a device's memory: `python -m benchmarks.offload`.

On the CPU, host and device are one memory. So this runs on the tests' simulated device, which
counts the bytes of its tensors and raises at its limit. It says nothing of speed.
"""

import argparse
from functools import partial

import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from benchmarks.contenders import quiet_trainer, silence, sizes_of, world_size
from benchmarks.launch import Failure, run_ranks
from benchmarks.taught import Taught
from lightning_sharded import Sharded2DStrategy

RECOMPUTE = {"activation_checkpointing": True}
SIDES = {
    "peer": None,
    "recompute": RECOMPUTE,
    "offload": RECOMPUTE | {"activation_offload": True},
}


class Reader(LightningModule):
    """A Llama with the proportions of Llama 3 8B, at another width."""

    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=width * 7 // 2,
            vocab_size=vocabulary,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=1,
            use_cache=False,
        )
        self.net = transformers.LlamaForCausalLM(config)

    def training_step(self, batch, batch_idx):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Peer(Taught, Reader):
    def blocks(self):
        return self.net.model.layers

    def shard(self, dp):
        for index, block in enumerate(self.blocks()):
            self.blocks()[index] = checkpoint_wrapper(block)
        super().shard(dp)


def train(side: str, tokens: int, options: argparse.Namespace) -> tuple[int, float]:
    """Run on each rank, and return its peak in bytes and its last loss."""
    from tests.simulated import device, frameworks, kernels

    silence()
    kernels.use_flash_attention()
    device.set_memory_limit(int(options.limit))
    dp, tp = sizes_of(options.layout)
    sizes = {"data_parallel_size": dp, "tensor_parallel_size": tp}
    is_peer = SIDES[side] is None
    strategy = (
        ModelParallelStrategy(**sizes) if is_peer else Sharded2DStrategy(**sizes | SIDES[side])
    )
    strategy.parallel_devices = [device.DEVICE] * (dp * tp)
    model = (Peer if is_peer else Reader)(options.width, options.layers, options.vocabulary)
    losses = []
    model.on_before_backward = lambda loss: losses.append(loss.item())
    trainer = quiet_trainer(strategy, frameworks.LightningAccelerator(), max_epochs=1)
    batches = torch.randint(options.vocabulary, (options.steps, 1, tokens))
    trainer.fit(model, torch.utils.data.DataLoader(batches, None))
    assert not device.races(), device.races()
    return torch.sim.max_memory_allocated(), losses[-1]


def attempt(side: str, tokens: int, options: argparse.Namespace) -> tuple[int, float] | None:
    """Return the highest peak and a loss, or None if the memory runs out."""
    results = run_ranks(world_size(options.layout), partial(train, side, tokens, options), 1800)
    failures = [result for result in results if isinstance(result, Failure)]
    if any("out of memory" in failure.message for failure in failures):
        return None
    if failures:
        raise RuntimeError(failures[0].trace)
    return max(results)


def fits(side: str, tokens: int, options: argparse.Namespace) -> bool:
    found = attempt(side, tokens, options)
    outcome = f"{found[0] / 1e6:.2f} MB, loss {found[1]:.6f}" if found else "out of memory"
    print(f"{side} at {tokens} tokens: {outcome}", flush=True)
    return found is not None


def longest(side: str, options: argparse.Namespace) -> int:
    """Double the length until it fails, and then bisect."""
    low, high = 0, options.stride
    while fits(side, high, options):
        low, high = high, 2 * high
    while high - low > options.stride:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(side, middle, options) else (low, middle)
    return low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 32, "layers": 32, "vocabulary": 1002, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--layout", default="2x1")
    parser.add_argument("--limit", type=float, default=20e6, help="bytes of each device")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=list(SIDES))
    parser.add_argument("--stride", type=int, default=64, help="the search's precision in tokens")
    parser.add_argument("--tokens", type=int, nargs="+", help="try these, and do not search")
    options = parser.parse_args()
    for side in options.sides:
        for tokens in options.tokens or ():
            fits(side, tokens, options)
        if not options.tokens:
            print(f"{side} fits {longest(side, options)} tokens")


if __name__ == "__main__":
    main()
