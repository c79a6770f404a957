"""Running the scripts of launch/ as torchrun does, on ranks that are forked and so start at once."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

from tests.support.ranks import run_ranks

FOLDER = Path(__file__).parents[2] / "launch"


def launch(world, *commands, env=None):
    """Run each command, a script's name and its arguments, and give what all its ranks printed."""
    stores = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in commands]
    env = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": "True", "CUDA_VISIBLE_DEVICES": ""} | (env or {})
    outputs = run_ranks(world, _run, commands, [store.port for store in stores], env=env)
    return ["".join(parts) for parts in zip(*outputs, strict=True)]


def _run(rank, commands, ports):
    dist.barrier()
    dist.destroy_process_group()
    sys.path.insert(0, str(FOLDER))
    outputs = []
    for (script, *arguments), port in zip(commands, ports, strict=True):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        sys.argv = [script, *map(str, arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(FOLDER / script), run_name="__main__")
        outputs.append(output.getvalue())
    return outputs
