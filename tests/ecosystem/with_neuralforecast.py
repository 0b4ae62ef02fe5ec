from pathlib import Path

import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

from tests.ecosystem.job import QUIET, waves

MODEL, LAYOUTS = "`NHITS`", ("2x2",)
SAVING = "`NeuralForecast.save`, `.load`; `enable_checkpointing=True`, `load_from_checkpoint`"


def scenario(job):
    # Each rank draws windows from its own series, so only equal series give one global batch.
    (series,) = waves(1, 48).tolist()
    rows = [
        {"unique_id": str(number), "ds": time, "y": value}
        for number in range(2)
        for time, value in enumerate(series)
    ]
    model = NHITS(
        h=6,
        input_size=12,
        max_steps=4,
        mlp_units=3 * [[32, 32]],
        batch_size=2 // job.run.dp,
        windows_batch_size=None,
        optimizer=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.03},
        learning_rate=0.03,
        enable_checkpointing=True,
        **QUIET,
        **job.devices("pytorch_lightning"),
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(pd.DataFrame(rows))
    weights = job.weights(forecaster.models[0])
    forecaster.save("saved")  # It writes on rank 0 alone.
    job.wait()
    loaded = NeuralForecast.load("saved")
    (best,) = Path("checkpoints").iterdir()
    forecasts = []
    for each in (loaded.models[0], NHITS.load_from_checkpoint(best, weights_only=False)):
        each.trainer_kwargs = {"accelerator": "cpu", "devices": 1, **QUIET}
        loaded.models = [each]
        forecasts.append(torch.tensor(loaded.predict()["NHITS"].to_numpy()))
    return weights, forecasts
