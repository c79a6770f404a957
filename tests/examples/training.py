"""A job for examples to checkpoint."""

import torch

import dcheckpoint as dc


def job(**more):
    """The names that a training script has, after its first step."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)

    def train_step(batch=None):
        model(torch.ones(4) if batch is None else batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train_step()
    names = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "train_step": train_step}
    return {"torch": torch, "dc": dc, **names, **more}
