"""Trains a tiny GPT-2 on random tokens with the Hugging Face Trainer."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume-from-checkpoint")
arguments = parser.parse_args()

set_seed(4711)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
dataset = [{"input_ids": row, "labels": row} for row in torch.randint(64, (1024, 8))]
settings = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=80,
    save_steps=2,
    save_total_limit=3,
    learning_rate=0.01,
    disable_tqdm=True,
)
trainer = Trainer(model, settings, train_dataset=dataset)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model("final")
