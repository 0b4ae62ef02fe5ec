import lightning.pytorch as pl
import numpy as np
import torch
from chemprop import data, models, nn

from tests.ecosystem.job import QUIET

MODEL, LAYOUTS = "`MPNN`", ("2x2",)
SAVING = "`save_model`, `load_from_file`; `load_from_checkpoint`"
MOLECULES = "CCO CC(=O)O c1ccccc1 CCN C1CCCCC1 CC(C)O OCCO c1ccncc1".split()


def scenario(job):
    points = [
        data.MoleculeDatapoint.from_smi(each, np.array([len(each) / 5])) for each in MOLECULES
    ]
    dataset = data.MoleculeDataset(points)
    loader = data.build_dataloader(dataset, len(points) // job.run.dp, shuffle=False)
    torch.manual_seed(0)
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN())
    trainer = pl.Trainer(max_epochs=4, **QUIET, **job.devices("lightning"))
    trainer.fit(model, loader, loader)
    models.save_model(file := f"model-{job.run.rank}.pt", model)
    best = trainer.checkpoint_callback.best_model_path
    loaded = [
        models.MPNN.load_from_file(file),
        models.MPNN.load_from_checkpoint(best),
    ]
    graphs = data.BatchMolGraph([point.mg for point in dataset])
    return job.weights(model), [each.eval()(graphs).detach() for each in loaded]
