"""Each contender's way to save, load and save in the background. A path is a folder or an s3:// address."""

import contextlib
import importlib.util
import os
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import dcheckpoint as dc

OURS = "dcheckpoint"


class Contender:
    """`start` returns when training may go on, `before_step` when the optimizer may step, `wait` once durable."""

    loads = reshards = True

    def before_step(self):
        pass

    def close(self):
        pass


class Ours(Contender):
    """The functions, which plan and connect anew each time, and the manager for background saves."""

    def __init__(self, work, root, overlap=False):
        self._manager = dc.CheckpointManager(f"{root}/run", keep_last=1, layout=work.layout, overlap=overlap)
        self._step = 0

    def save(self, work, path):
        dc.save(work.state, path, layout=work.layout)

    def load(self, work, path):
        dc.load(work.state, path, layout=work.layout)

    def start(self, work, path):
        self._step += 1
        self._manager.save(self._step, work.state)

    def wait(self):
        self._manager.wait()

    def close(self):
        self._manager.close()


class OurSaver(Contender):
    loads = reshards = False

    def __init__(self, work):
        self._saver = dc.Saver(layout=work.layout)

    def save(self, work, path):
        self._saver.save(work.state, path)

    def start(self, work, path):
        self.wait = self._saver.async_save(work.state, path).result

    def close(self):
        self._saver.close()


class Dcp(Contender):
    """Tuned: a cached plan, four writer threads and a cached stager, which is pinned and asynchronous on a GPU."""

    def __init__(self, tuned, cuda, staged_meanwhile=False):
        self._threads, self.loads, self.reshards = (4, False, False) if tuned else (1, True, True)
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True) if tuned else None
        self._stager = DefaultStager(StagingOptions(cuda, False, staged_meanwhile, cuda)) if tuned else None
        self._group = dist.new_group(backend="gloo")
        self._staging = None

    def _writer(self, path):
        if path.startswith("s3://"):
            from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

            return FsspecWriter(path, thread_count=self._threads)
        return dcp.FileSystemWriter(path, thread_count=self._threads)

    def save(self, work, path):
        dcp.save(work.ready, storage_writer=self._writer(path), planner=self._planner)

    def load(self, work, path):
        dcp.load(work.ready, checkpoint_id=path)

    def start(self, work, path):
        options = {"planner": self._planner, "process_group": self._group, "async_stager": self._stager}
        response = dcp.async_save(work.ready, storage_writer=self._writer(path), **options)
        self._staging = getattr(response, "staging_completion", None)
        self.wait = getattr(response, "upload_completion", response).result

    def before_step(self):
        if self._staging is not None:
            self._staging.result()

    def close(self):
        if self._stager is not None:
            self._stager.close()


class Connector(Contender):
    """DCP on s3torchconnector."""

    def __init__(self):
        from s3torchconnector import S3ClientConfig

        self._options = {"s3client_config": S3ClientConfig(force_path_style=True)}

    def save(self, work, path):
        from s3torchconnector.dcp import S3StorageWriter

        dcp.save(work.ready, storage_writer=S3StorageWriter("us-east-1", path, **self._options))

    def load(self, work, path):
        from s3torchconnector.dcp import S3StorageReader

        dcp.load(work.ready, storage_reader=S3StorageReader("us-east-1", path, **self._options))


class TorchCheckpointing(Contender):
    reshards = False

    def __init__(self):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self._manager = config.build()

    def save(self, work, path):
        self._manager.save(path, work.ready)

    def load(self, work, path):
        self._manager.load(path, into=work.ready)

    def close(self):
        self._manager.close()


class PerRankFile(Contender):
    """Each rank's local tensors in one file, synced. There are no names, checksums or resharding."""

    reshards = False

    def __init__(self, write, read):
        self._write, self._read = write, read

    def save(self, work, path):
        if not work.replicated or dist.get_rank() == 0:
            os.makedirs(path, exist_ok=True)
            self._write({str(n): tensor for n, tensor in enumerate(work.tensors)}, name := f"{path}/{dist.get_rank()}")
            with open(name) as file:
                os.fsync(file.fileno())

    def load(self, work, path):
        for key, tensor in self._read(f"{path}/{0 if work.replicated else dist.get_rank()}").items():
            work.tensors[int(key)].copy_(tensor)


def blocking(work, root, device):
    found = {OURS: Ours(work, root), "Saver": OurSaver(work)}
    found |= {"DCP": Dcp(False, device == "cuda"), "DCP tuned": Dcp(True, device == "cuda")}
    if root.startswith("s3://"):
        if importlib.util.find_spec("s3torchconnector"):
            found["connector"] = Connector()
        return found
    if importlib.util.find_spec("torch_checkpointing"):
        found["torch_checkpointing"] = TorchCheckpointing()
    if "data" not in work.state:
        import safetensors.torch

        found["torch.save"] = PerRankFile(torch.save, torch.load)
        found["safetensors"] = PerRankFile(safetensors.torch.save_file, safetensors.torch.load_file)
    return found


def in_background(work, root, device):
    cuda = device == "cuda"
    found = {OURS: Ours(work, root + "/a"), "Saver": OurSaver(work), "overlap": Ours(work, root + "/b", overlap=True)}
    found |= {"DCP": Dcp(False, cuda), "DCP tuned": Dcp(True, cuda)}
    if cuda:
        found["DCP overlap"] = Dcp(True, cuda, staged_meanwhile=True)
    return found


@contextlib.contextmanager
def closing(contenders, only):
    warnings.simplefilter("ignore")
    try:
        yield {name: each for name, each in contenders.items() if not only or name in only}
    finally:
        for contender in contenders.values():
            contender.close()
