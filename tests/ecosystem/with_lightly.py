import copy

import pytorch_lightning as pl
import torch
import torchvision
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from torch import nn
from torch.utils.data import DataLoader

from tests.ecosystem.job import QUIET

MODEL, LAYOUTS = "BYOL on a ResNet-18", ("2x2",)
SAVING = "`load_from_checkpoint`; `torch.save(backbone.state_dict())`"


def new_backbone():
    return nn.Sequential(*list(torchvision.models.resnet18().children())[:-1], nn.Flatten())


class BYOL(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(new_backbone(), BYOLProjectionHead(512, 256, 64))
        self.predictor = BYOLPredictionHead(64, 256, 64)
        self.target = copy.deepcopy(self.online)
        deactivate_requires_grad(self.target)

    def training_step(self, views, batch_idx):
        update_momentum(self.online, self.target, m=0.9)
        first, second = views.unbind(1)
        return NegativeCosineSimilarity()(self.predictor(self.online(first)), self.target(second))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def scenario(job):
    torch.manual_seed(0)
    model, images = BYOL(), torch.randn(8, 2, 3, 32, 32, dtype=torch.float64)
    trainer = pl.Trainer(
        precision="64-true", max_epochs=2, **QUIET, **job.devices("pytorch_lightning")
    )
    trainer.fit(model, DataLoader(images, len(images) // job.run.dp))
    if trainer.is_global_zero:
        torch.save(model.online[0].state_dict(), "backbone.pt")
    trainer.strategy.barrier()
    weights = job.weights(model)
    if not trainer.is_global_zero:  # Only the first rank's result is compared.
        return None
    loaded = new_backbone().double().eval()
    loaded.load_state_dict(torch.load("backbone.pt"))
    best = BYOL.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).double().eval()
    return weights, [each(images[:, 0]).detach() for each in (loaded, best.online)]
