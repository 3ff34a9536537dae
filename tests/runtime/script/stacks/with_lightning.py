"""Lightning's Trainer, with accumulation, a schedule, validation and checkpoints: with_lightning.py FOLDER"""

import os
import sys
from pathlib import Path

import lightning
import torch
from common import ACCUMULATE, BATCH, NORM, SAVED_STEP, STEPS, tokens, values
from lightning.pytorch.callbacks import ModelCheckpoint
from nano import Gpt
from torch.utils.data import DataLoader


class LitGpt(lightning.LightningModule):
    def __init__(self, seed=7):
        super().__init__()
        self.gpt, self.losses = Gpt(seed), []

    def training_step(self, ids):
        self.losses.append((loss := self.gpt(ids)).item())
        return loss

    def validation_step(self, ids):
        self.losses.append(self.gpt(ids).item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(model, folder, clip, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "2")),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        strategy="ddp",
        max_epochs=STEPS // SAVED_STEP,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=NORM if clip else None,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = (DataLoader(tokens(steps), batch_size=BATCH) for steps in (SAVED_STEP, 1))
    trainer.fit(model, *loaders, ckpt_path=checkpoint)


def run(folder, clip):
    fit(trained := LitGpt(0), folder, clip)
    reloaded = LitGpt.load_from_checkpoint(folder / "epoch=1.ckpt")
    fit(resumed := LitGpt(8), folder / "again", clip, folder / "epoch=0.ckpt")
    models = {"trained": trained, "reloaded": reloaded, "resumed": resumed}
    return {"losses": trained.losses} | {name: values(model) for name, model in models.items()}


if __name__ == "__main__":
    fit(LitGpt(0), Path(sys.argv[1]), clip=True)
