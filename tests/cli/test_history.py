"""`history` and `rollback`, and what `top` shows of drafts and versions."""


def test_history_and_rollback(cli, store):
    first = store.publish("set", {"a": 1}, keep=3, attrs={"step": "1\x1b[2J"})
    second = store.publish("set", {"a": 2, "b": 3})
    lines = cli("history", "set").splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [[str(second), "2"], [str(first), "1"]]
    assert "step=1" in lines[2]
    assert "\x1b" not in lines[2]
    assert str(first) in cli.fails("rollback", "set", 5)
    assert "if_revision" in cli.fails("rollback", "set", first, "--if-revision", first)
    new = cli.json("rollback", "set", first)["revision"]
    assert [version["revision"] for version in cli.json("history", "set")] == [new, second, first]
    assert dict(store.fetch_all("set")) == {"a": 1}


def test_load_keeps_versions_and_save_takes_one(cli, store):
    first = store.publish("set", {"a": [1.0]})
    cli("save", "set", "first.safetensors")
    cli("load", "first.safetensors", "set", "--keep", 3)
    store.publish("set", {"a": [2.0]})
    cli("save", "set", "old.npz", "--revision", first)
    cli("load", "old.npz", "again")
    assert store.fetch("again/a").tolist() == [1.0]


def test_top_shows_drafts_and_versions(cli, store):
    old = store.publish("set", {"a": 1}, keep=2)
    store.publish("set", {"a": 2})
    draft = store.draft("set", tag="step-\x1b[2J7", writers=3).begin()
    text, found = cli("top"), cli.json("top")
    draft.abort()
    assert all(part in text for part in ("DRAFT OF", "1/3", "RETAINED", str(old)))
    assert "\x1b" not in text
    assert (found["drafts"][0]["writers"], found["retained"][0]["revision"]) == (3, old)
