import lightning.pytorch as pl
import pandas as pd
import torch
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.metrics import QuantileLoss

from tests.ecosystem.job import QUIET, waves

MODEL, LAYOUTS = "`TemporalFusionTransformer`", ("2x2",)
SAVING = "`best_model_path`, `load_from_checkpoint`"


def scenario(job):
    rows = [
        {"series": str(number), "time": time, "value": value}
        for number, series in enumerate(waves(4, 23).tolist())
        for time, value in enumerate(series)
    ]
    data = TimeSeriesDataSet(
        pd.DataFrame(rows),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=12,
        max_prediction_length=4,
        static_categoricals=["series"],
        time_varying_unknown_reals=["value"],
        add_relative_time_idx=True,
    )
    torch.manual_seed(0)
    options = {"hidden_size": 16, "attention_head_size": 2, "dropout": 0.0, "optimizer": "sgd"}
    model = TemporalFusionTransformer.from_dataset(
        data, loss=QuantileLoss(), learning_rate=0.03, **options
    )
    loader = data.to_dataloader(train=False, batch_size=len(data) // job.run.dp)
    trainer = pl.Trainer(max_epochs=4, gradient_clip_val=0.1, **QUIET, **job.devices("lightning"))
    trainer.fit(model, loader, loader)
    best = trainer.checkpoint_callback.best_model_path
    loaded = TemporalFusionTransformer.load_from_checkpoint(best)
    inputs, _ = next(iter(data.to_dataloader(train=False, batch_size=4)))
    return job.weights(model), loaded.eval()(inputs).prediction.detach()
