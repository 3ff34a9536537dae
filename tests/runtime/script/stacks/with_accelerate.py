"""A loop under accelerate, with accumulation, a schedule, `save_state` and `save_pretrained`."""

import torch
from accelerate import Accelerator
from common import ACCUMULATE, BATCH, NORM, SAVED_STEP, STEPS, tiny_llama, tokens, values
from torch.utils.data import DataLoader


def train(plain, folder, clip, *, resume=False, before_prepare=lambda *both: both):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    model, optimizer, loader, schedule = accelerator.prepare(
        *before_prepare(plain, optimizer), DataLoader(tokens(), batch_size=BATCH), schedule
    )
    if resume:
        accelerator.load_state(folder / "checkpoint")
        loader = accelerator.skip_first_batches(loader, SAVED_STEP * ACCUMULATE)
    losses = []
    for ids in loader:
        with accelerator.accumulate(model):
            loss = model(input_ids=ids, labels=ids).loss
            accelerator.backward(loss)
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), NORM)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) == SAVED_STEP * ACCUMULATE and not resume:
            accelerator.save_state(folder / "checkpoint")
    if not resume:
        accelerator.unwrap_model(model).save_pretrained(
            folder / "final", is_main_process=accelerator.is_main_process
        )
    accelerator.wait_for_everyone()
    return losses


def run(folder, clip, **options):
    losses = train(trained := tiny_llama(0), folder, clip, **options)
    reloaded = type(trained).from_pretrained(folder / "final")
    train(resumed := tiny_llama(8), folder, clip, resume=True, **options)
    return {"losses": losses, "trained": values(trained), "reloaded": values(reloaded), "resumed": values(resumed)}
