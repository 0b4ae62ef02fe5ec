"""Arguments as Hydra passes them. OmegaConf's containers are neither lists nor dicts."""

from collections import UserDict, UserList

import pytest

import lightning_sharded
import lightning_sharded.fabric
from lightning_sharded import ShardedCheckpointIO


def as_config(value):
    if isinstance(value, dict):
        return UserDict({key: as_config(item) for key, item in value.items()})
    return UserList(map(as_config, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("module", [lightning_sharded, lightning_sharded.fabric])
def test_strategies_take_any_sequence_and_mapping(module):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    arguments = {
        "engine": "zero3",
        "activation_checkpointing": ["net.layers.*.mlp"],
        "tp_plan": {"net.layers.*.attn": "replicate"},
        "deepspeed_config": {"zero_optimization": zero, "bf16": {"enabled": True}},
    }
    found = module.Sharded2DStrategy(**as_config(arguments)).settings
    assert found == module.Sharded2DStrategy(**arguments).settings

    zero["offload_optimizer"]["device"] = "nvme"
    with pytest.raises(ValueError, match=r'\{"device": "nvme"\}\. The devices to offload to'):
        module.Sharded2DStrategy(**as_config(arguments))


def test_file_system_gets_plain_storage_options():
    options = {"client_kwargs": {"hosts": ["a", "b"]}, "auth": ("user", "word")}
    plugin = ShardedCheckpointIO(storage_options=as_config(options))
    given = plugin.location_of("memory://last.ckpt", as_config({"tries": [1]})).fs.storage_options
    assert given == options | {"tries": [1]}
    inner = given["client_kwargs"]
    assert [type(value) for value in (inner, inner["hosts"], given["tries"])] == [dict, list, list]
