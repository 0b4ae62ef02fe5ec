from pathlib import Path

import torch
from lightning.fabric import Fabric
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy, load_checkpoint
from torch.utils.data import DataLoader

MODEL, LAYOUTS = "`GPT`, as a small Llama 3.2", ("2x2",)
SAVING = "`fabric.save`, `fabric.load`, `load_checkpoint`"
SLOW_PATHS = ("index_copy_ needs them whole",)  # Its KV cache has room for all heads.
SIZES = {"n_layer": 2, "n_embd": 64, "n_head": 8, "n_query_groups": 2, "head_size": 8}
SIZES |= {"intermediate_size": 96, "vocab_size": 96, "padded_vocab_size": 96, "block_size": 16}


def set_up(fabric):
    with fabric.init_module():
        model = GPT(Config.from_name("Llama-3.2-1B", **SIZES))
    model = fabric.setup(model)
    return model, fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3))


def scenario(job):
    fabric = Fabric(**job.devices("fabric"))
    fabric.launch()
    fabric.seed_everything(0)
    tokens = torch.randint(96, (32, 17))
    model, optimizer = set_up(fabric)
    if job.is_sharded:
        assert fabric.strategy.plan.styles["transformer.h.0.attn.qkv"] == "colwise"
    for batch in fabric.setup_dataloaders(DataLoader(tokens, 8 // job.run.dp)):
        fabric.backward(chunked_cross_entropy(model(batch[:, :-1]), batch[:, 1:]))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
    fabric.save("step.ckpt", {"model": model, "optimizer": optimizer})
    resumed, its_optimizer = set_up(fabric)
    fabric.load("step.ckpt", {"model": resumed, "optimizer": its_optimizer})
    loaded, _ = set_up(fabric)
    load_checkpoint(fabric, loaded, Path("step.ckpt"))
    with torch.no_grad():
        loaded.set_kv_cache(batch_size=2)
        cached = loaded(tokens[:2, :8], torch.arange(8)), loaded(tokens[:2, 8:9], torch.tensor([8]))
        return job.weights(model), resumed(tokens[:2, :-1]), cached
