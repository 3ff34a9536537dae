"""Hugging Face's Trainer, with its own optimizer, schedule, logging and checkpoints: with_trainer.py FOLDER"""

import sys
from pathlib import Path

from common import ACCUMULATE, BATCH, NORM, SAVED_STEP, STEPS, tiny_llama, tokens, values
from transformers import Trainer, TrainingArguments


def trainer_of(model, folder, clip):
    arguments = TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        learning_rate=0.01,
        max_grad_norm=NORM if clip else 0,
        logging_steps=SAVED_STEP,
        save_steps=SAVED_STEP,
        report_to="none",
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens()])


def run(folder, clip):
    (trainer := trainer_of(trained := tiny_llama(0), folder, clip)).train()
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    reloaded = type(trained).from_pretrained(folder / "final")
    checkpoint = str(folder / f"checkpoint-{SAVED_STEP}")
    trainer_of(resumed := tiny_llama(8), folder / "again", clip).train(resume_from_checkpoint=checkpoint)
    logged = [each[key] for each in trainer.state.log_history if "loss" in each for key in ("loss", "grad_norm")]
    return {"losses": logged, "trained": values(trained), "reloaded": values(reloaded), "resumed": values(resumed)}


if __name__ == "__main__":
    trainer_of(tiny_llama(0), Path(sys.argv[1]), clip=True).train()
