"""What a kill at any moment of an export leaves, and what an overwrite must leave alone."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint.errors import ExistsError
from dcheckpoint.storage import open_store
from dcheckpoint.storage.local import LocalStore
from tests.support.ranks import run_ranks

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ONE, TWO, THREE = None, 12_000, 7_500
"""Values of `max_shard_size` that give a model of that size so many files."""
FOREIGN = {"notes.txt": b"mine", "model.bin": b"another tool's", "samples/model.safetensors": b"mine too"}


class Watched(LocalStore):
    """Calls `look` around each change that readers can see, when the folder is as a kill would leave it."""

    def __init__(self, path, look, links=True):
        super().__init__(str(path))
        self.look, self.links, self.turn = look, links, threading.RLock()

    def child(self, name):
        return Watched(self.where(name), self.look, self.links)

    def link(self, *names):
        return self.links and super().link(*names)

    def put(self, *arguments, **options):
        super().put(*arguments, **options)
        self.look()

    def _publish(self, *paths):
        with self.turn:
            super()._publish(*paths)
            self.look()

    def delete(self, names):
        for name in names:
            super().delete([name])
            self.look()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def moments(source, target, links=True, **options):
    """Overwrite `target`, and give a copy of it for each state that it passes through."""
    states = [contents(target)]

    def look():
        try:
            state = {name: data for name, data in contents(target).items() if not name.endswith(".tmp")}
        except FileNotFoundError:  # another thread has renamed its file, and will look next
            return
        if state != states[-1]:
            states.append(state)

    dc.export(source, Watched(target, look, links), overwrite=True, **options)
    return [write(target.with_name(f"{target.name}-{number}"), state) for number, state in enumerate(states)]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[3, 1, 4, 1, 5]])).logits


def tensors(path, **options):
    checkpoint = dc.open(path, **options)
    return {name: checkpoint[name].read().tolist() for name in checkpoint.catalog.tensors}


def assert_one_switch(seen, *order):
    assert [key for key, _ in itertools.groupby(seen)] == list(order)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders that transformers wrote, their logits and their weights. With the wrong config, weights still load."""
    folder, outputs = tmp_path_factory.mktemp("models"), {}
    for seed, (name, activation) in enumerate({"old": "silu", "retrained": "silu", "other": "relu"}.items()):
        torch.manual_seed(seed)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, hidden_act=activation))
        model.save_pretrained(folder / name)
        (folder / name / "merges.txt").write_text(activation)
        outputs[name] = logits(model)
    return folder, outputs, [tensors(folder / name) for name in outputs]


def model_in(target, models):
    """The name of the model that transformers loads, which has to be whole and with no other model's tokenizer."""
    folder, outputs, weights = models
    found = logits(hf.AutoModelForCausalLM.from_pretrained(target))
    (name,) = [name for name, expected in outputs.items() if torch.equal(found, expected)]
    assert contents(target).get("merges.txt") in (None, (folder / name / "merges.txt").read_bytes())
    assert tensors(target) == weights[list(outputs).index(name)]
    return name


@pytest.mark.parametrize(
    ("before", "after", "new", "links"),
    [
        (ONE, ONE, "retrained", True),
        (ONE, ONE, "other", False),
        (ONE, TWO, "retrained", False),
        (TWO, ONE, "retrained", False),
        (TWO, ONE, "other", True),
        (TWO, TWO, "other", False),
        (THREE, TWO, "retrained", True),
    ],
)
def test_transformers_finds_one_whole_model_at_every_moment(before, after, new, links, models, tmp_path):
    folder, target = models[0], write(tmp_path / "out", FOREIGN)
    dc.export(folder / "old", target, max_shard_size=before)
    assert len(list(target.glob("*.safetensors"))) == 1 + [ONE, TWO, THREE].index(before)
    dc.export(folder / new, write(tmp_path / "clean", FOREIGN), max_shard_size=after)
    left = moments(folder / new, target, links, max_shard_size=after)
    assert_one_switch([model_in(state, models) for state in left], "old", new)
    for state in left:
        dc.export(folder / new, state, max_shard_size=after, overwrite=True)
        assert contents(state) == contents(target) == contents(tmp_path / "clean")
        assert not list(state.glob(".*"))


def test_an_overwrite_of_a_killed_overwrite_keeps_the_model_in_the_hidden_folder(models, source, tmp_path):
    folder = models[0]
    dc.export(folder / "old", tmp_path / "out", max_shard_size=TWO)
    left = moments(folder / "other", tmp_path / "out", max_shard_size=TWO)
    by_config, by_index = (
        next(state for state in order if b".dcheckpoint" in (state / name).read_bytes())
        for order, name in [(left, "config.json"), (left[::-1], "model.safetensors.index.json")]
    )
    bare = source(load_file(folder / "other/model.safetensors"))
    dc.export(bare, shutil.copytree(by_config, tmp_path / "bare"), overwrite=True)
    assert model_in(tmp_path / "bare", models) == "other"
    for state in by_config, by_index:
        again = moments(folder / "retrained", state, max_shard_size=TWO)
        assert_one_switch([model_in(each, models) for each in again], "other", "retrained")


def test_pickled_shards_are_replaced_whole(models, tmp_path):
    folder, target = models[0], shutil.copytree(models[0] / "old", tmp_path / "out")
    state, shard = load_file(target / "model.safetensors"), "pytorch_model-00001-of-00001.bin"
    torch.save(state, target / shard)
    (target / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(state, shard)}
    (target / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    left = moments(folder / "other", target, max_shard_size=TWO)
    assert_one_switch([model_in(state, models) for state in left], "old", "other")
    assert not list(target.glob("*.bin*"))


def test_the_bucket_holds_one_whole_model_after_every_change(models, s3, tmp_path):
    folder, bucket, seen = models[0], s3.new_bucket(), []
    dc.export(folder / "old", bucket, max_shard_size=TWO, storage_options=s3.options)

    def download():
        keys = [item["Key"] for item in s3.client.list_objects_v2(Bucket=bucket[5:])["Contents"]]
        return {key: s3.client.get_object(Bucket=bucket[5:], Key=key)["Body"].read() for key in keys}

    def looking(change):
        def changed(*arguments):
            result = change(*arguments)
            seen.append(model_in(write(tmp_path / str(len(seen)), download()), models))
            assert tensors(bucket, storage_options=s3.options) == tensors(tmp_path / str(len(seen) - 1))
            return result

        return changed

    store = open_store(bucket, s3.options)
    store.put, store.link, store.delete = map(looking, (store.put, store.link, store.delete))
    dc.export(folder / "other", store, max_shard_size=TWO, overwrite=True)
    assert_one_switch(seen, "old", "other")
    dc.export(folder / "other", tmp_path / "clean", max_shard_size=TWO)
    assert download() == contents(tmp_path / "clean")


@pytest.mark.parametrize(("alpha", "gap"), [(8, []), (32, [None])])
def test_an_adapter_is_never_beside_the_settings_of_another(alpha, gap, models, tmp_path):
    import peft

    def base():
        return hf.LlamaForCausalLM.from_pretrained(models[0] / "old")

    def found_in(state):
        assert tensors(state) in [tensors(tmp_path / name) for name in outputs]
        if not (state / "adapter_config.json").exists():
            return None
        found = logits(peft.PeftModel.from_pretrained(base(), state))
        (name,) = [name for name, expected in outputs.items() if torch.equal(found, expected)]
        return name

    outputs = {}
    for name, scale, modules in ("old", 8, ["q_proj", "v_proj"]), ("new", alpha, ["v_proj", "q_proj"]):
        settings = peft.LoraConfig(r=2, lora_alpha=scale, target_modules=modules, init_lora_weights=False)
        model = peft.get_peft_model(base(), settings)
        model.save_pretrained(tmp_path / name)
        file = tmp_path / name / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": modules}))
        outputs[name] = logits(model)
    dc.export(tmp_path / "old", tmp_path / "out")
    assert_one_switch(map(found_in, moments(tmp_path / "new", tmp_path / "out")), "old", *gap, "new")


@pytest.mark.parametrize("copied", [False, True])
def test_a_native_checkpoint_is_never_beside_the_config_of_another(copied, models, tmp_path):
    folder, new = models[0], models[0] / "other"
    dc.export(folder / "old", tmp_path / "out", format="native")
    if copied:
        new = dc.export(new, tmp_path / "native", format="native").path
    seen = []
    for state in moments(new, tmp_path / "out", format="native"):
        (name,) = [name for name in ("old", "other") if tensors(state) == tensors(folder / name)]
        assert contents(state).get("config.json") in (None, (folder / name / "config.json").read_bytes())
        seen.append(name)
        done = dc.export(new, state, format="native", overwrite=True)
        assert sorted(os.listdir(state)) == done.files
    assert_one_switch(seen, "old", "other")


def export_until_killed(rank, source, folder, options):
    """Export to `folder`/0, /1 and so on, each in a process that is killed one change later. Gives how many died."""
    for fatal in itertools.count():
        if options["overwrite"]:
            shutil.copytree(folder / "old", folder / str(fatal))
        if (child := os.fork()) == 0:
            changes = itertools.count(-fatal)

            def die(event, _, changes=changes):
                if event in ("os.link", "os.rename", "os.remove", "os.rmdir") and next(changes) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.addaudithook(die)
                dc.export(source, folder / str(fatal) / "out", **options)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            return fatal
    return None


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("format", ["hf", "torch", "native"])
def test_a_kill_leaves_the_old_or_the_new_and_the_next_export_clears_up(format, overwrite, source, tmp_path):
    old, new = (source({name: torch.randn(300) for name in "ab"}, file) for file in ("old.pt", "new.pt"))
    options = {"format": format, "max_shard_size": None if format == "torch" else 2000}
    dc.export(old, tmp_path / "old/out", **options)

    def job(rank):
        dc.export(new, tmp_path / "warm", **options)  # so that no child has to import anything
        return export_until_killed(rank, new, tmp_path, options | {"overwrite": overwrite})

    (kills,) = run_ranks(1, job)
    seen = []
    for folder in (tmp_path / str(fatal) for fatal in range(kills + 1)):
        try:
            seen.append(tensors(folder / "out"))
        except dc.CheckpointError:
            seen.append(None)
        done = dc.export(new, folder / "out", overwrite=seen[-1] is not None, **options)
        assert tensors(folder / "out") == tensors(new)
        assert os.listdir(folder) == ["out"]
        assert format == "torch" or sorted(os.listdir(folder / "out")) == done.files
    assert_one_switch(seen, tensors(old) if overwrite else None, tensors(new))


def test_shards_that_no_export_left_go_only_with_overwrite(models, tmp_path):
    download = {"model-00001-of-00002.safetensors": b"half of a download"}
    with pytest.raises(ExistsError, match="shards of a model"):
        dc.export(models[0] / "old", write(tmp_path, download))
    assert contents(tmp_path) == download
    done = dc.export(models[0] / "old", tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == done.files


def test_a_failed_first_export_leaves_the_config_that_waited(models, source, tmp_path):
    shutil.copy(models[0] / "old/config.json", write(tmp_path / "out", FOREIGN))
    before, checkpoint = contents(tmp_path / "out"), dc.open(source({"w": torch.ones(9000), "v": torch.ones(9000)}))
    (tmp_path / "source.pt").unlink()
    with pytest.raises(dc.CheckpointError, match=r"source\.pt"):
        dc.export(checkpoint, tmp_path / "out", dtype="bf16", max_shard_size=TWO)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("format", ["hf", "native"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_overwrite_changes_nothing_behind_a_link(format, link, models, tmp_path):
    """The target is a snapshot in a hub's cache, whose hidden folders lead there too."""
    cache, target = tmp_path / "cache", tmp_path / "out"
    dc.export(models[0] / "old", cache, format=format, max_shard_size=TWO)
    target.mkdir()
    for file in cache.iterdir():
        link(file, target / file.name)
    for number in (1, 3):
        (target / f".dcheckpoint-export-{number}").symlink_to(cache)
    before = contents(cache)
    dc.export(models[0] / "other", target, format=format, max_shard_size=TWO, overwrite=True)
    assert tensors(target) == tensors(models[0] / "other")
    assert contents(cache) == before


def test_templates_behind_a_link_are_not_replaced(models, tmp_path):
    theirs = write(tmp_path / "theirs", {"tools.jinja": b"theirs"})
    ours = write(
        shutil.copytree(models[0] / "old", tmp_path / "in"), {"additional_chat_templates/tools.jinja": b"ours"}
    )
    (write(tmp_path / "out", FOREIGN) / "additional_chat_templates").symlink_to(theirs)
    with pytest.raises(ExistsError, match="is a link"):
        dc.export(ours, tmp_path / "out", overwrite=True)
    assert contents(theirs) == {"tools.jinja": b"theirs"}


def test_a_step_is_not_overwritten_through_a_link_or_by_way_of_its_run(tmp_path):
    with dc.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, {"model": {"w": torch.ones(3)}})
        manager.wait()
        (tmp_path / "best").symlink_to(manager.path(1))
    new, before = {"model": {"w": torch.zeros(3)}}, contents(tmp_path / "run")
    dc.save(new, tmp_path / "new")
    with pytest.raises(ExistsError, match="is a link to step-"):
        dc.save(new, tmp_path / "best", overwrite=True)
    for target, options in itertools.product(["best", "run"], [{}, {"dtype": "bf16"}]):
        with pytest.raises(ExistsError, match=r"is a link to step-|root of a run"):
            dc.export(tmp_path / "new", tmp_path / target, format="native", overwrite=True, **options)
    with pytest.raises(ExistsError, match="another kind"):
        dc.export(tmp_path / "new", tmp_path / "best", overwrite=True)
    assert contents(tmp_path / "run") == before
    for _ in range(2):
        dc.save(new, tmp_path / "run", overwrite=True)
    assert contents(tmp_path / "run").items() >= before.items()

    (tmp_path / "last").symlink_to(tmp_path / "new")
    dc.save({"model": {"w": torch.ones(2)}}, tmp_path / "last", overwrite=True)
    assert tensors(tmp_path / "new") == {"model/w": [1, 1]}
