"""transformers' Trainer, for one run."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainingArguments

from runner.tasks import IGNORED_TARGET

from benchmarks.measure import report
from benchmarks.workload import Shuffled, Workload, adamw, loss_of


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.network(inputs)
        return {"loss": loss_of(logits, labels), "logits": logits}


def accuracy(found: Any) -> dict[str, float]:
    right = found.predictions == found.label_ids
    return {"acc": float(right[found.label_ids != IGNORED_TARGET].mean())}


def train(work: Workload, scheduler: str, lr: float, seed: int) -> None:
    model = WithLoss(work.network(seed))
    optimizer = adamw(model, lr)
    splits: dict[str, Any] = {
        name: [{"inputs": x, "labels": y} for x, y in zip(*pair, strict=True)]
        for name, pair in work.splits.items()
    }
    arguments = TrainingArguments(
        output_dir="trainer",
        use_cpu=True,
        seed=seed,
        max_steps=work.steps,
        max_grad_norm=0,
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        eval_strategy="steps",
        eval_steps=work.eval_every,
        save_strategy="no",
        logging_steps=10,
        report_to="wandb",
        disable_tqdm=True,
    )

    class InOrder(Trainer):
        def _get_train_sampler(self, train_dataset: Any = None) -> Shuffled:
            return Shuffled(work, seed)

    trainer = InOrder(
        model,
        arguments,
        train_dataset=splits["train"],
        eval_dataset=splits["val"],
        optimizers=(optimizer, LambdaLR(optimizer, work.rates(scheduler, 1))),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=accuracy,
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    report(trainer.evaluate(splits["test"])["eval_acc"], seconds)


if __name__ == "__main__":
    keys = dict(word.split("=", 1) for word in sys.argv[1:])
    work = Workload(keys["model"], int(keys["steps"]), keys.get("text", ""))
    train(work, keys["scheduler"], float(keys["lr"]), int(keys["seed"]))
