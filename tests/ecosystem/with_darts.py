import torch
from darts import TimeSeries
from darts.models import NBEATSModel
from pytorch_lightning import Trainer

from tests.ecosystem.job import QUIET, waves

MODEL, LAYOUTS = "`NBEATSModel`", ("2x2",)
SAVING = "`save_checkpoints=True`, `load_from_checkpoint(best=True)`; `model.save`, `.load`"


def scenario(job):
    series = TimeSeries.from_values(waves(1, 47)[0].numpy())
    model = NBEATSModel(
        input_chunk_length=12,
        output_chunk_length=4,
        num_stacks=2,
        layer_widths=32,
        n_epochs=4,
        batch_size=32 // job.run.dp,
        random_state=0,
        model_name="waves",
        work_dir=".",  # The default is the working folder at the time of the import.
        save_checkpoints=True,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.03},
        pl_trainer_kwargs=QUIET | job.devices("pytorch_lightning"),
    )
    model.fit(series, val_series=series)
    model.save("model.pt")
    job.wait()
    on_one_device = {"accelerator": "cpu", "devices": 1, **QUIET}
    loaded = NBEATSModel.load("model.pt", pl_trainer_kwargs=on_one_device, trusted=True)
    best = NBEATSModel.load_from_checkpoint("waves", ".", best=True, trusted=True)
    alone = Trainer(**on_one_device)
    forecasts = loaded.predict(4, series), best.predict(4, series, trainer=alone)
    return job.weights(model.model), [torch.tensor(each.values()) for each in forecasts]
