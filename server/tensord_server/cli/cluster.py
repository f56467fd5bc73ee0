"""`cluster`, `drain` and `drop-replica`: the commands about a cluster."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from tensord import ClusterInfo, ClusterSet
from tensord._common.sizes import format_size
from tensord_server import status_text
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns


def cluster(client: Client) -> None:
    """List the cluster's servers, its sets and their replicas."""
    found = client.store.cluster()
    client.report(asdict(found), cluster_lines(found))


def drop_replica(client: Client, prefix: Annotated[str, Argument(metavar="PREFIX")]) -> None:
    """Give up this server's copy of a cluster set, if enough others have one."""
    client.store.drop_replica(prefix)
    client.report({"prefix": prefix}, [f"dropped this server's copy of {prefix}"])


def drain(
    client: Client,
    undo: Annotated[
        bool, Option("--undo", envvar="TENSORD_UNDO", help="Take replicas and publishes again.")
    ] = False,
) -> None:
    """Hand this server's copies of cluster sets to others, so that it can stop."""
    done = client.store.drain(undo=undo)
    lines = [f"other servers have {prefix}" for prefix in done.handed]
    lines += (f"only this server has {what}" for what in done.left)
    lines.append("it takes replicas again" if undo else "it is drained, and takes no more replicas")
    client.report(asdict(done), lines)


def cluster_lines(found: ClusterInfo) -> Iterator[str]:
    servers = [("SERVER", "SETS", "SIZE")]
    for address in found.servers:
        count = len(found.sets_on(address))
        servers.append((address, f"{count:,}", format_size(found.bytes_on(address))))
    yield from columns(servers, right=(1, 2))
    if found.sets:
        header = ("SET", "REVISION", "TENSORS", "SIZE", "REPLICAS", "STATE", "HOLDERS")
        yield ""
        yield from columns([header, *map(_row, found.sets)], right=(2, 3, 4))
    if found.pulls:
        rows = [("PULLING", "FOR", "FROM", "SO FAR")]
        for pull in found.pulls:
            sources = [(x.address, status_text.source(x)) for x in pull.sources] or [("", "")]
            rows += ((pull.prefix, status_text.duration(pull.seconds), *x) for x in sources)
        yield ""
        yield from columns(rows)
    traffic = found.traffic
    pulls = [
        (way, format_size(nbytes), format_size(whole))
        for way, nbytes, whole in (
            ("sent", traffic.sent_bytes, traffic.sent_for_bytes),
            ("received", traffic.received_bytes, traffic.received_for_bytes),
        )
        if whole
    ]
    if pulls:
        yield ""
        yield from columns([("THIS SERVER", "ON THE WIRE", "STOOD FOR"), *pulls], right=(1, 2))


def _row(one: ClusterSet) -> tuple[str, ...]:
    figures = str(one.revision), f"{one.tensors:,}", format_size(one.nbytes), str(one.replicas)
    shards = f"{one.shards} shards{', some' * (one.state == 'lost')} on " if one.shards else ""
    return one.prefix, *figures, one.state, shards + " ".join(one.holders)
