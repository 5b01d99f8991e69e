"""Lightning under Hydra, as its documentation sets it up, with one checkpoint at the end."""

import time
from dataclasses import dataclass
from typing import Any

import hydra
import lightning
import wandb
from hydra.core.config_store import ConfigStore
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measure import report
from benchmarks.workload import Pair, Shuffled, Workload, accuracy_of, adamw, loss_of


@dataclass
class Config:
    model: str
    steps: int
    scheduler: str
    lr: float
    seed: int
    text: str = ""


class Classifier(lightning.LightningModule):
    def __init__(self, work: Workload, config: Config) -> None:
        super().__init__()
        self.network, self.lr = work.network(config.seed), config.lr
        self.factor = work.rates(config.scheduler, 1)

    def score(self, batch: Pair, split: str) -> Tensor:
        logits = self.network(batch[0])
        loss = loss_of(logits, batch[1])
        self.log_dict({f"{split}/loss": loss, f"{split}/acc": accuracy_of(logits, batch[1])})
        return loss

    def training_step(self, batch: Pair) -> Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: Pair) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Pair) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> Any:
        optimizer = adamw(self.network, self.lr)
        return [optimizer], [{"scheduler": LambdaLR(optimizer, self.factor), "interval": "step"}]

    def on_train_start(self) -> None:
        self.start = time.perf_counter()

    def on_train_end(self) -> None:
        self.seconds = time.perf_counter() - self.start


ConfigStore.instance().store("config", Config)


@hydra.main(config_name="config", version_base="1.3")
def main(config: Config) -> None:
    work = Workload(config.model, config.steps, config.text)
    samplers = {"train": Shuffled(work, config.seed)}
    loaders = {
        name: DataLoader(TensorDataset(*pair), work.batch_size, sampler=samplers.get(name))
        for name, pair in work.splits.items()
    }
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=work.steps,
        val_check_interval=work.eval_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=WandbLogger(offline=True),
        log_every_n_steps=10,
        callbacks=[LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Classifier(work, config)
    trainer.fit(module, loaders["train"], loaders["val"])
    trainer.save_checkpoint("last.ckpt")
    (tested,) = trainer.test(module, loaders["test"], verbose=False)
    wandb.finish()
    report(tested["test/acc"], module.seconds)


if __name__ == "__main__":
    main()
