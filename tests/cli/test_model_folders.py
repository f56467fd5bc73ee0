"""A model's folder keeps its JSON files through `load` and `save`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import run_command

CONFIG = {"model_type": "llama", "note": "é", "big": 1e400}


@pytest.fixture
def folder(cli):
    (path := Path("model")).mkdir()
    save_file({"w": np.ones(2)}, path / "model.safetensors", {"format": "pt"})
    return path


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("config.json", "utf-8"), ("config.json", "utf-8-sig"), ("Config.JSON", "utf-16")],
)
def test_the_config_goes_in_and_comes_out(cli, store, folder, name, encoding):
    text = json.dumps(CONFIG, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    (folder / name).write_bytes(text.encode(encoding))
    cli("load", folder, "m")
    assert json.loads(store.fetch_all("m").attrs["tensord.config"]) == CONFIG
    cli("save", "m", "out/")
    assert json.loads(Path("out/config.json").read_text()) == CONFIG
    assert b"tensord.config" not in Path("out/model.safetensors").read_bytes()


@pytest.mark.parametrize("text", ["{", json.dumps(["x" * 2**20])], ids=["broken", "large"])
def test_a_config_that_cannot_be_kept_replaces_no_version(store, folder, text):
    (folder / "config.json").write_text(text)
    revision = store.publish("m", {"w": 1})
    result = run_command("load", folder.resolve(), "m", "--address", store.address)
    assert (result.returncode, "config.json" in result.stderr) == (1, True)
    assert store.fetch_all("m").revision == revision


def test_the_further_modules_of_a_sentence_transformer_go_in_and_come_out(cli, store, folder):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    (folder / "modules.json").write_text(json.dumps(modules))
    for module in ("1_Pooling", "2_Dense"):
        (folder / module).mkdir()
        (folder / module / "config.json").write_text(json.dumps({"of": module}))
    save_file({"linear.weight": np.full(2, 7.0)}, folder / "2_Dense/model.safetensors")
    cli("load", folder, "m")
    assert list(store.fetch_all("m")) == ["2_Dense/model.safetensors/linear.weight", "w"]
    cli("save", "m", "out/")
    assert load_file("out/2_Dense/model.safetensors")["linear.weight"].tolist() == [7, 7]
    assert list(load_file("out/model.safetensors")) == ["w"]
    assert json.loads(Path("out/1_Pooling/config.json").read_text()) == {"of": "1_Pooling"}
    assert json.loads(Path("out/modules.json").read_text()) == modules


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("adapter_config.json", "{}", "no adapter_model.safetensors"),
        ("adapter_config.json", "{", "cannot be read as JSON"),
        ("modules.json", '[{"path": "../other"}]', "outside its folder"),
        ("config.json", '{"transformers_weights": "/etc/w.safetensors"}', "outside its folder"),
        ("config.json", '{"transformers_weights": "gone.safetensors"}', "No such file"),
        ("generation_config.json", json.dumps(["x" * 2**20]), "over the limit"),
    ],
    ids=range(6),
)
def test_a_folder_that_cannot_be_kept_whole_is_refused(cli, store, folder, name, text, cause):
    (folder / name).write_text(text)
    assert cause in cli.fails("load", folder, "m")
    assert store.list() == []


def test_a_set_cannot_have_files_written_outside_its_folder(cli, store):
    store.publish("tensor", {"../w.safetensors/w": np.ones(2)})
    store.publish("attr", {"w": np.ones(2)}, attrs={"tensord.file/../a.json": "{}"})
    for prefix in ("tensor", "attr"):
        assert "not in its folder" in cli.fails("save", prefix, "out/")


@pytest.mark.parametrize("name", ["model.gguf", "model"])
def test_gguf_is_refused_by_name(cli, name):
    Path(name).write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    assert "GGUF" in cli.fails("load", name, "m")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_of_pytorch_keeps_its_ties(cli, store, zipped):
    torch = pytest.importorskip("torch")
    weight = torch.arange(6.0).bfloat16().reshape(2, 3)
    state = {"in": weight, "out": weight, "turned": weight.T}
    torch.save(state, "model.pt", _use_new_zipfile_serialization=zipped)
    cli("load", "model.pt", "m")
    torch.testing.assert_close(dict(store.fetch_all("m", framework="torch")), state, rtol=0, atol=0)
    assert store["m/in"].is_shared_with(store["m/out"])
    torch.save({"model": state, "epoch": 3}, "nested.ckpt")
    assert "'model' is a dict" in cli.fails("load", "nested.ckpt", "m")
    torch.save({"w": Trap()}, "trap.pt", _use_new_zipfile_serialization=zipped)
    assert "could run code" in cli.fails("load", "trap.pt", "m")
    assert not Path("unpickled").exists()
