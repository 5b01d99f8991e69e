"""A transformers script that knows nothing of runner. trainer_state.json keeps the score."""

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

parser = HfArgumentParser(TrainingArguments)  # type: ignore[arg-type]
(args,) = parser.parse_args_into_dataclasses()

# Sequences that count up by 1 to 4, the same for every seed.
torch.manual_seed(0)
tokens = (torch.randint(32, (1000, 1)) + torch.randint(1, 5, (1000, 1)) * torch.arange(12)) % 32
examples = [{"input_ids": row, "labels": row} for row in tokens]

set_seed(args.seed)
config = GPT2Config(
    vocab_size=32, n_positions=12, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
trainer = Trainer(model, args, train_dataset=examples[:800], eval_dataset=examples[800:])
trainer.train()
trainer.evaluate()
trainer.save_state()
