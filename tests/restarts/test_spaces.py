"""Spaces, their charges and renewed deadlines, after a kill and after a rewrite of the journal."""

import tensord
from teams.support import check_filled, fill
from tensord_server import Server


def test_spaces_survive_a_kill(host):
    with host.connect() as store:
        spaces = fill(store)
    host.restart()
    with host.connect() as store:
        check_filled(store, spaces)
        store.remove_space("c")
    host.restart()
    with host.connect() as store:
        assert [space.prefix for space in store.spaces()] == ["c/in"]


def test_spaces_survive_a_rewrite(folder):
    with Server({"cpu": "8MiB"}, memory_dir=folder) as old, tensord.connect(old.address) as store:
        spaces = fill(store)
        old._store.catalog.recorder.rewrite()
    with Server({"cpu": "8MiB"}, memory_dir=folder) as new, tensord.connect(new.address) as store:
        check_filled(store, spaces)
