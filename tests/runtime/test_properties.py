"""Seeded random models, layouts, engines, options and save points; and random damage."""

import contextlib
import json
import random
import resource
import shutil
import sys
import time
import zlib
from functools import partial
from pathlib import Path

import pytest

from benchmarks.memory import status_bytes
from lightning_sharded import load_full_checkpoint
from lightning_sharded.init.errors import CheckpointError
from tests.families import FusedAttention, FusedGate, GroupedFusedAttention, sequential_mlp
from tests.harness import ENGINES, ROOT, assert_close, assert_identical, in_tiers, launch, reference
from tests.models import MLP, Attention, Language, adamw, sgd, tokens
from tests.programs.program import InvalidProgram, Program

LAYOUTS = ("1x1", "2x1", "3x1", "4x1", "1x2", "1x3", "1x4", "2x2")


def random_model(draw):
    heads, kv_heads = draw.choice([(4, 4), (4, 2), (4, 1), (6, 3), (3, 3), (12, 2)])
    attention = [partial(Attention, heads, kv_heads), FusedAttention]
    attention.append(partial(GroupedFusedAttention, draw.choice([1, 2, 4])))
    options = {
        "attn": draw.choice(attention),
        "mlp": draw.choice([partial(MLP, draw.randint(5, 50)), MLP, FusedGate, sequential_mlp]),
        "layers": draw.randint(1, 3),
        "tied": draw.random() < 0.5,
    }
    optimizer, seed = draw.choice([sgd, adamw]), draw.random()

    def make():
        model, freezing = Language(optimizer, **options), random.Random(seed)
        for parameter in model.net.parameters():
            parameter.requires_grad_(freezing.random() > 0.15)
        return model

    return make


def random_strategy(draw):
    layout = draw.choice(LAYOUTS)
    switches = ("sequence_parallel", "activation_checkpointing", "cpu_offload", "split_logits")
    options = {name: draw.random() < 0.3 for name in switches}
    options["replicate_size"] = draw.choice([1, 1, 2]) if layout[0] in "24" else 1
    options |= {"engine": draw.choice(ENGINES), "resident_bytes": draw.choice([0, 9000, "auto"])}
    return layout, options


@pytest.mark.parametrize("seed", in_tiers(range(60), quick=1, in_ci=2))
def test_any_run_that_is_cut_in_two_is_the_reference(seed):
    draw = random.Random(seed)
    make, save_point = random_model(draw), draw.randint(1, 4)
    trainer = {"accumulate_grad_batches": draw.choice([1, 2]), "max_epochs": -1}
    trainer["gradient_clip_val"] = draw.choice([None, 0.3])

    def leg(run, steps, **options):
        record = run.fit(make(), tokens(), tokens(11), max_steps=steps, **trainer, **options)
        run.last_trainer.save_checkpoint(f"{steps}.ckpt")
        return record

    legs = []
    for steps, start in ((save_point, None), (5, f"{save_point}.ckpt")):
        layout, strategy = random_strategy(draw)
        print(layout, strategy)
        first, *others = launch(
            layout, partial(leg, steps=steps, ckpt_path=start, strategy=strategy)
        )
        assert_identical(others, [first] * len(others))
        legs.append(first)
    Path("5.ckpt").unlink()
    expected = reference(partial(leg, steps=5))
    for key in ("losses", "grads"):
        assert_close(legs[0][key] + legs[1][key], expected[key])
    assert_close(legs[1]["weights"], expected["weights"])


ODD_VALUES = (
    *(None, True, -1, 0, 1, 7, 2**31, 2**61, 2**70, 1.5, float("nan"), "", "float64", "qint8"),
    *([], {}, [2**40, 2**40], [0] * 300, "../outside.bin", "/etc/hostname", "a\0b", "x" * 9999),
)


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places_in(value[key])


def mutated(text, draw):
    if draw.random() < 0.2:
        position = draw.randrange(len(text))
        return text[:position] + draw.choice(["", "[" * 10**5, "9", text[position + 1 :]])
    manifest = json.loads(text)
    part = manifest if draw.random() < 0.5 else {k: manifest[k] for k in ("files", "rest")}
    holder, key = draw.choice(list(places_in(part)))
    action = draw.choice(["set", "set", "drop", "rename"])
    if action == "set":
        holder[key] = draw.choice(ODD_VALUES)
    elif action == "drop" or isinstance(holder, list):
        del holder[key]
    else:
        holder[str(draw.choice(ODD_VALUES))] = holder.pop(key)
    # With the right checksum, so that the checks behind it are reached.
    body = {k: v for k, v in manifest.items() if k not in ("format", "version", "crc32")}
    return json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(body, sort_keys=True).encode())})


@pytest.mark.parametrize("version", [1, 2])
def test_every_damage_to_a_manifest_is_a_quick_error_or_changes_nothing(version):
    folder = Path(shutil.copytree(ROOT / f"tests/checkpoints/version{version}.ckpt", "copy.ckpt"))
    text = (folder / "manifest.json").read_text()

    def tensors():
        checkpoint = load_full_checkpoint(folder)
        return checkpoint["state_dict"], [own["state"] for own in checkpoint["optimizer_states"]]

    def scenario(_):
        expected, draw, opened, errors = tensors(), random.Random(0), set(), 0
        cap = status_bytes("VmData") + 2**28
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
        for _ in range(400):
            (folder / "manifest.json").write_text(mutated(text, draw))
            started = time.process_time()
            try:
                assert_identical(tensors(), expected)
            except CheckpointError as error:
                assert folder.name in str(error)
                errors += 1
            assert time.process_time() - started < 2
        assert {Path(path).absolute().parent for path in opened if ".py" not in path} == {
            folder.absolute()
        }
        return errors

    assert launch(None, scenario)[0] > 300


@pytest.mark.parametrize("seed", in_tiers(range(40), quick=1, in_ci=3))
def test_random_program(seed):
    for each in range(seed, 400, 40):
        with contextlib.suppress(InvalidProgram):  # It diverges on one device too.
            return Program.drawn(each).check()
    pytest.fail("No program ran on one device.")
