"""States whose values say which step they are of, and ways to look at a run without the code under test."""

import contextlib
import time
from pathlib import Path

import torch

import dcheckpoint as dc


def weights(step, size=512):
    return torch.randn(size, generator=torch.Generator().manual_seed(step))


def state_at(step):
    return {"weights": weights(step), "step": step}


def tuned(step, frozen=50_000):
    """A large frozen base and a small adapter."""
    model = torch.nn.Module()
    model.base = torch.nn.Parameter(weights(-1, frozen), requires_grad=False)
    model.adapter = torch.nn.Parameter(weights(step, 64))
    return {"model": model, "step": step}


def blank_tuned(frozen=50_000):
    state = tuned(0, frozen)
    state["model"].base.data.zero_()
    return state


def assert_tuned(state, step):
    assert state["step"] == step
    assert torch.equal(state["model"].base, weights(-1, state["model"].base.numel()))
    assert torch.equal(state["model"].adapter, weights(step, 64))


def train(root, steps, make=state_at, resume=None, **options):
    """One job from start to end. Gives the steps that it leaves."""
    with dc.CheckpointManager(root, **options) as manager:
        manager.restore(make(0), resume)
        for step in steps:
            manager.save(step, make(step))
    return manager.steps()


def restored(root, step=None, **options):
    """The step that a new job resumes from, whose values are checked."""
    state = state_at(-5)
    with dc.CheckpointManager(root, **options) as manager:
        found = manager.restore(state, step)
    if found is not None:
        assert state["step"] == found
        assert torch.equal(state["weights"], weights(found))
    return found


def folders(root, step=None):
    return sorted(Path(root).glob("step-*" if step is None else f"step-{step:08}-*"))


def numbers(root):
    return [int(folder.name.split("-")[1]) for folder in folders(root)]


def damage(folder, pattern="*.safetensors"):
    """Flip a bit in the middle of the folder's largest file, in place."""
    file = max(Path(folder).glob(pattern), key=lambda file: file.stat().st_size)
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size - 100)
        byte = opened.read(1)[0]
        opened.seek(-1, 1)
        opened.write(bytes([byte ^ 1]))


def inodes(folder):
    return {file.stat().st_ino for file in Path(folder).iterdir()}


def disk_use(root):
    return sum({file.stat().st_ino: file.stat().st_size for file in Path(root).rglob("*") if file.is_file()}.values())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def blocked(path):
    """Meanwhile nothing can be written under `path`, because a file is in its way."""
    path, aside = Path(path), Path(f"{path}.aside")
    if moved := path.exists():
        path.rename(aside)
    path.write_text("")
    try:
        yield
    finally:
        path.unlink()
        if moved:
            aside.rename(path)


def model_at(value, size=256):
    """A module whose one parameter holds `value` throughout."""
    return {"model": torch.nn.ParameterDict({"weight": torch.full((size,), float(value))})}


def resumed(root, step=None, **options):
    """The step that a new job resumes from, and the value that `model_at` then holds."""
    state = model_at(-1)
    with dc.CheckpointManager(root, **options) as manager:
        found = manager.restore(state, step)
    return found, state["model"].weight[0].item()


def contents(folder):
    """Every file below a folder, with its bytes and the time when it was written."""
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(folder).rglob("*") if file.is_file()}
