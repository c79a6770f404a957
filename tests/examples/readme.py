import torch

from tests.examples.training import job


def introduction():
    return job(steps=500)


def fine_tune_get_preempted_publish():
    dataset = torch.randn(64, 4)
    return job(steps=20, dataset=dataset)
