"""This also holds the private names of Python that saving/exit.py uses to what it assumes of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.saving.states import assert_holds
from tests.support.s3 import free_port


def test_a_program_finishes_its_save_or_exits_badly(tmp_path, s3):
    bucket = s3.new_bucket()
    (tmp_path / "file").touch()
    command = [sys.executable, Path(__file__).with_name("endings.py"), tmp_path, bucket, str(free_port())]
    env = os.environ | s3.env | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {
        "rank 0": 0,
        "rank 1": 0,
        "disk": 0,
        "s3": 0,
        "crashed": 1,
        "from_an_exit_handler": 0,
        "failed": 1,
        "failed_on_s3": 1,
        "failed_and_seen": 0,
        "failed_in_a_forked_child": 1,
        "failed_in_a_thread_that_outlives_the_main_one": 3,
    }, done.stderr
    assert done.stderr.count("the program ended with a checkpoint unfinished") == 3
    assert (tmp_path / "handler ran").exists()
    for name in ("disk", "crashed", "from_an_exit_handler", "ranks"):
        assert_holds(tmp_path / name, {"w": torch.arange(1000.0)})
    assert_holds(f"{bucket}/s3", {"w": torch.arange(1000.0).repeat(4500)}, storage_options=s3.options)
