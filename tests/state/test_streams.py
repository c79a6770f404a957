"""The random streams of accelerators, on a device type that the test adds to torch."""

import types

import torch

import dcheckpoint as dc
from tests.support.ranks import run_ranks


def add_accelerator():
    """Like CUDA's, this module queues calls until it starts, and runs a queued seed last. Gives it."""
    generator, queued, seeds, device = torch.Generator(), [], [], types.ModuleType("toy")

    def init():
        device.is_initialized = lambda: True
        while queued or seeds:
            (queued or seeds).pop(0)()

    def when_started(queue, call):
        queue.append(call)
        if device.is_initialized():
            init()

    device.init, device.is_initialized, device.is_available = init, lambda: False, lambda: True
    device.seed_with = lambda seed: when_started(seeds, lambda: generator.manual_seed(seed))
    device.set_rng_state = lambda state: when_started(queued, lambda: generator.set_state(state))
    device.get_rng_state = lambda: init() or generator.get_state()
    device.draw = lambda: init() or torch.rand(3, generator=generator).tolist()
    torch.utils.rename_privateuse1_backend("toy")
    torch._register_device_module("toy", device)
    return device


def test_an_accelerators_stream_is_restored_before_the_device_starts(tmp_path):
    def save(rank):
        device = add_accelerator()
        device.seed_with(1)
        dc.save({"rng": dc.RNG()}, tmp_path / "unused")
        assert not device.is_initialized()
        device.draw()
        dc.save({"rng": dc.RNG()}, tmp_path / "used")
        return device.draw()

    def load(rank):
        device = add_accelerator()
        device.seed_with(2)
        dc.load({"rng": dc.RNG()}, tmp_path / "used")
        return device.draw()

    assert run_ranks(1, save) == run_ranks(1, load)


def test_streams_load_with_and_without_the_accelerator(tmp_path):
    dc.save({"rng": dc.RNG()}, tmp_path / "without")
    expected = torch.rand(3).tolist()

    def job(rank):
        add_accelerator().draw()
        dc.load({"rng": dc.RNG()}, tmp_path / "without")
        dc.save({"rng": dc.RNG()}, tmp_path / "with")
        return torch.rand(3).tolist()

    assert run_ranks(1, job) == [expected]
    dc.load({"rng": dc.RNG()}, tmp_path / "with")
    assert torch.rand(3).tolist() == expected
