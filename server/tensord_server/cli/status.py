"""`status`: who has which version of a set, and where the time of each host's update went."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from tensord import NotFound, SetStatus
from tensord._common.sizes import format_size
from tensord_server import status_text as text
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns, counted


def status(client: Client, prefix: Annotated[str, Argument(metavar="PREFIX")]) -> None:
    """Show a set's versions, the lag of each host and follower, and their pulls."""
    found = client.store.status(prefix)
    if found.state == "absent" and not (found.followers or found.notice):
        raise NotFound(f"there is no set {prefix!r}, and nobody follows it; see `tensord ls`")
    client.report(asdict(found), _lines(found))


def _lines(found: SetStatus) -> Iterator[str]:
    hosts = sum(bool(one.lag_versions or one.error) for one in found.hosts)
    followers = sum(bool(one.lag_versions) for one in found.followers)
    yield (
        f"{found.prefix} is {found.state}. Behind: {hosts} of {counted(len(found.hosts), 'host')} "
        f"and {followers} of {counted(len(found.followers), 'follower')}"
    )
    if found.state in ("short", "lost"):
        what = "too few servers have" if found.state == "short" else "no server has"
        yield f"! {what} its newest version, or one of its shards; see `tensord cluster`"
    if found.notice:
        yield f"As last seen, because {found.notice}"
    yield from _table(
        ("REVISION", "TAG", "SIZE", "ATTRS"),
        [
            (
                str(one.revision),
                one.tag,
                format_size(one.nbytes),
                " ".join(f"{key}={value}" for key, value in sorted(one.attrs.items())),
            )
            for one in found.versions
            if one.is_kept
        ],
    )
    yield from _table(
        ("HOST", "HAS", "STATE"),
        [
            (
                one.address or "this server",
                "?" if one.error else found.label(one.revision),
                _state(
                    f"no answer: {one.error}" if one.error else "",
                    one.lag_versions,
                    one.lag_seconds,
                )
                + ", draining" * one.is_draining,
            )
            for one in sorted(found.hosts, key=lambda one: (not one.error, -one.lag_versions))
        ],
    )
    yield from _table(
        ("FOLLOWER", "HOST", "HAS", "FOR", "STATE"),
        [
            (
                one.name,
                one.server or "this server",
                found.label(one.revision),
                text.duration(one.seconds),
                _state("", one.lag_versions, one.lag_seconds),
            )
            for one in sorted(found.followers, key=lambda one: -one.lag_versions)
        ],
    )
    pulls = [(host.address, pull) for host in found.hosts for pull in host.pulls]
    for address, pull in sorted(pulls, key=lambda pair: -pair[1].seconds):
        yield ""
        what = found.label(pull.revision) if pull.revision else "a new version"
        yield f"{address}, {what}: {text.outcome(pull)} ({text.phases(pull)})"
        yield from (f"  from {one.address}: {text.source(one)}" for one in pull.sources)
        if remark := text.remark(pull):
            yield f"  {remark}"


def _state(trouble: str, versions: int, seconds: float) -> str:
    return f"! {said}" if (said := trouble or text.lag(versions, seconds)) else "ok"


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> Iterator[str]:
    if rows:
        yield ""
        yield from columns([header, *rows])
