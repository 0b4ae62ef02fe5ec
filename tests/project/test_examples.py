"""The scripts that no page's test compares with one device learn as one device does."""

import runpy

import pytest
from lightning.pytorch import seed_everything

from lightning_sharded.demos.text import TextData
from tests.harness import ROOT, assert_close, launch, reference


@pytest.mark.extended
@pytest.mark.parametrize(("script", "layout"), [("experts", "2x2"), ("long_sequences", "1x1c2")])
def test_script_learns_as_one_device_does(script, layout):
    def scenario(run):
        name = "__main__" if run.layout else "example"
        found = runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name=name)
        if run.layout:
            return found["trainer"].callback_metrics["loss"]
        seed_everything(0)
        long = {"tokens": 2048, "global_batch_size": 2} if script == "long_sequences" else {}
        model = found["LongReader" if long else "Mixture"]()
        (trainer := run.trainer(max_steps=10)).fit(model, TextData(**long))
        return trainer.callback_metrics["loss"]

    loss = launch(layout, scenario, accelerator="cpu")[0]
    assert_close(loss, reference(scenario, accelerator="cpu"))
    assert loss < 4.5  # A model that knows nothing has 5.5.
