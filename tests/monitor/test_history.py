"""Drafts and versions in the metrics and on the page."""

from clusters import weights
from harness import MIB


def test_drafts_and_versions_are_shown(site):
    store = site.connect()
    assert "Open drafts" not in site.get("/").text
    old = store.publish("<i>set", weights(0), keep=2)
    store.publish("<i>set", weights(1))
    with store.draft("<i>set", tag="<b>tag") as draft, store.open("<i>set"):
        draft.put_all(weights(2, count=1))
        for name in ("drafts", "retained_versions", "open_versions"):
            assert site.metric(f"tensord_{name}") == 1
        assert site.metric("tensord_history_bytes", place="cpu") == 4 * MIB
        assert site.metric("tensord_draft_bytes", place="cpu") == MIB
        page = site.get("/").text
    assert all(text in page for text in ("Open drafts", "&lt;b&gt;tag", "Retained", str(old)))
    assert not any(markup in page for markup in ("<i>set", "<b>tag"))
