"""A model's folder keeps its JSON files through `load` and `save`."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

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
def test_a_config_that_cannot_be_kept_costs_no_tensor(store, folder, text):
    (folder / "config.json").write_text(text)
    result = run_command("load", folder.resolve(), "m", "--address", store.address)
    assert (result.returncode, "passing over config.json" in result.stderr) == (0, True)
    assert store.fetch_all("m").attrs == {"format": "pt"}
