"""One process: other tools' files, export, inference and the command line, each beside the tool that users have."""

import collections
import os
import shutil
import subprocess
import sys
import warnings
from functools import partial

import accelerate
import peft
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dcheckpoint as dc
from scripts.benchmarks import measure
from scripts.benchmarks.peers import OURS

CONFIG = transformers.LlamaConfig(
    hidden_size=1536, intermediate_size=4096, num_hidden_layers=16, num_attention_heads=12, vocab_size=32000
)
"""2.2 GB in float32."""


class Suite:
    def __init__(self, folder, out):
        self.folder, self.out, self.scratch = folder, out, f"{folder}/scratch"

    def race(self, workload, task, sources, contenders, target=None, repeats=3):
        """Each contender runs from a cold cache, and until what it wrote to `scratch` is durable."""
        samples = collections.defaultdict(list)
        for _, name in measure.alternating(contenders, repeats):
            self.clear()
            for source in sources:
                measure.evict(source)
            samples[name].append(measure.seconds(lambda name=name: (contenders[name](), measure.evict(self.scratch))))
        more = {"target": target} if target else {}
        measure.add_row(
            self.out, "Other formats, export and inference", workload, task, measure.medians(samples), **more
        )

    def memory(self, workload, task, contenders):
        rises = {name: (self.clear(), measure.extra_memory(run) / 1e6)[1] for name, run in contenders.items()}
        measure.add_row(self.out, "Other formats, export and inference", workload, task, rises, "MB")

    def clear(self):
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.makedirs(self.scratch)


def _python(*arguments):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def files(suite, model, hf):
    pt, by_dcp, native = (f"{suite.folder}/{name}" for name in ("model.pt", "dcp", "native"))
    torch.save(model.state_dict(), pt)
    dcp.save({"model": model.state_dict()}, checkpoint_id=by_dcp)
    dc.save(model, native)
    tensors, out = f"{hf}/model.safetensors", f"{suite.scratch}/out"
    for workload, path, name, read, least in (
        ("safetensors", tensors, "safetensors", safetensors.torch.load_file, 1),
        ("torch.save", pt, "torch.load", torch.load, 2),
    ):
        suite.race(workload, "open", [path], {OURS: partial(dc.open, path)})
        theirs = {name: lambda read=read, path=path: model.load_state_dict(read(path))}
        suite.race(workload, "load", [path], {OURS: partial(dc.load, model, path)} | theirs, (name, least))
    theirs = {"DCP": lambda: dcp.load({"model": model.state_dict()}, checkpoint_id=by_dcp)}
    suite.race("DCP folder", "load", [by_dcp], {OURS: partial(dc.load, model, by_dcp)} | theirs)
    exports = {OURS: partial(dc.export, by_dcp, out, format="torch"), "DCP": partial(dcp_to_torch_save, by_dcp, out)}
    suite.race("DCP folder", "export to torch", [by_dcp], exports, ("DCP", 2))
    suite.memory("DCP folder", "export memory", exports)
    suite.race("native", "export to hf", [native], {OURS: partial(dc.export, native, out, format="hf")})
    suite.race("native", "verify", [native], {OURS: partial(dc.verify, native)})
    tool = ("-m", "dcheckpoint")
    converter = _python("-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", by_dcp, out)
    commands = {OURS: _python(*tool, "export", by_dcp, out, "--format", "torch"), "DCP": converter}
    suite.race("command line", "export", [by_dcp], commands)
    suite.race(
        "command line",
        "copy",
        [native],
        {OURS: _python(*tool, "copy", native, out), "cp": partial(shutil.copytree, native, out)},
    )
    suite.race("command line", "inspect", [native], {OURS: _python(*tool, "inspect", native)})
    suite.race("command line", "--help", [], {OURS: _python(*tool, "--help")})
    imports = {
        OURS: "import dcheckpoint as dc; dc.save, dc.load",
        "DCP": "import torch.distributed.checkpoint",
        "limit": "import torch",
    }
    suite.race("new process", "import", [], {name: _python("-c", code) for name, code in imports.items()})


def inference(suite, model, hf):
    adapter, out, tokens = f"{suite.folder}/adapter", f"{suite.scratch}/out", torch.tensor([[1, 2, 3]])
    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(adapter)
    pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, hf)

    def empty_then_load():
        with accelerate.init_empty_weights():
            empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(hf))
        dc.load(empty, hf)
        return empty

    with torch.no_grad():
        starts = {OURS: lambda: empty_then_load()(tokens), "from_pretrained": lambda: pretrained()(tokens)}
        suite.race("Llama folder", "to the first forward pass", [hf], starts, ("from_pretrained", 1))
    merges = {
        OURS: lambda: dc.export(dc.open(hf).merged(adapter), out, format="hf"),
        "peft": lambda: peft.PeftModel.from_pretrained(pretrained(), adapter).merge_and_unload().save_pretrained(out),
    }
    suite.race("Llama folder", "LoRA merge and export", [hf, adapter], merges, ("peft", 2))
    suite.memory("Llama folder", "LoRA merge memory", merges)


def main(folder, out):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    suite, hf = Suite(f"{folder}/foreign", out), f"{folder}/foreign/hf"
    model = transformers.LlamaForCausalLM(CONFIG)
    model.save_pretrained(hf)
    files(suite, model, hf)
    inference(suite, model, hf)
    shutil.rmtree(suite.folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
