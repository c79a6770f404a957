"""Times the manager's own work on one rank: `python -m scripts.benchmarks.manager`. It has no peer to stand beside."""

import statistics
import tempfile
import time

import torch

import dcheckpoint as dc


def idle_call(folder):
    """Microseconds for a call of `save` that is not due."""
    model = torch.nn.Linear(4, 4)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with dc.CheckpointManager(folder, every=10**9) as manager:
        started = time.perf_counter()
        for step in range(1, 200_001):
            manager.save(step, state)
        return (time.perf_counter() - started) / 0.2


def until_durable(folder):
    """Seconds until 1 GB of trainable weights is durable. All of it is checked for NaN."""
    state = {"model": torch.nn.ParameterList(torch.ones(1 << 22) for _ in range(60))}
    seconds = []
    with dc.CheckpointManager(folder, keep_last=1) as manager:
        for step in range(9):
            for parameter in state["model"]:
                parameter.data += 1
            started = time.perf_counter()
            manager.save(step, state)
            manager.wait()
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[2:])


def catch_up(folder, steps):
    """Seconds for an archive on the same disk to get so many small steps."""
    state = {"weights": torch.ones(1000)}
    with dc.CheckpointManager(f"{folder}/run") as manager:
        for step in range(steps):
            state["weights"] += 1
            manager.save(step, state)
    started = time.perf_counter()
    with dc.CheckpointManager(f"{folder}/run", archive=f"{folder}/archive") as manager:
        manager.restore(state)
        manager.save(steps, state)
    return time.perf_counter() - started


if __name__ == "__main__":
    rows = {
        "a call that is not due (µs)": idle_call,
        "1 GB of weights until durable": until_durable,
        "archiving 100 steps": lambda folder: catch_up(folder, 100),
        "archiving 1,000 steps": lambda folder: catch_up(folder, 1000),
    }
    for name, measure in rows.items():
        with tempfile.TemporaryDirectory(prefix="dcheckpoint-bench-") as scratch:
            print(f"| {name} | {measure(scratch):.3g} |", flush=True)
