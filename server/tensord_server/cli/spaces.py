"""`du`, `spaces`, `set-space`, `remove-space` and `touch`: the commands for a shared server."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from tensord import SpaceInfo, Usage
from tensord._common.sizes import format_size
from tensord.limits import MAX_CHILDREN
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns, counted

Prefix = Annotated[str, Argument(metavar="PREFIX", help='The space. "" is the whole store.')]


def du(
    client: Client,
    prefix: Annotated[
        str, Argument(metavar="PREFIX", help="Whole segments of a name.", show_default="all")
    ] = "",
) -> None:
    """Show the memory that a prefix holds, and each of its children, largest first."""
    store = client.store
    found = store.usage(prefix, max_children=MAX_CHILDREN)
    if prefix and not any(found[1:6]) and all(x.prefix != found.prefix for x in store.spaces()):
        store.touch(prefix)  # It raises NotFound, unless that is a set with nothing here.
    children = sorted(found.children.values(), key=lambda child: -child.held_bytes)
    header = ("PREFIX", "TENSORS", "HELD", "HISTORY", "DRAFTS", "DELETED")
    rows = [(x.prefix, f"{x.tensors:,}", *map(format_size, x[2:6])) for x in (*children, found)]
    rows[-1] = ("total", *rows[-1][1:])
    lines = list(columns([header, *rows], right=range(1, 6)))
    if found.has_more:
        lines.append(f"only the first {MAX_CHILDREN:,} children by name are listed")
    client.report(_record(found), lines)


def _record(usage: Usage) -> dict[str, Any]:
    return usage._asdict() | {"children": {x: _record(one) for x, one in usage.children.items()}}


def spaces(client: Client) -> None:
    """List the prefixes that have a quota or that evict."""
    found = client.store.spaces()
    client.report(list(map(asdict, found)), space_lines(found) if found else ["no spaces"])


def space_lines(found: Sequence[SpaceInfo]) -> Iterator[str]:
    rows = [
        (
            space.prefix or '""',
            format_size(space.charged_bytes),
            "-" if space.quota is None else format_size(space.quota),
            "yes" if space.evict else "no",
            f"{space.evictions:,}",
            f"{space.refusals:,}",
        )
        for space in found
    ]
    header = ("SPACE", "CHARGED", "QUOTA", "EVICTS", "EVICTIONS", "REFUSALS")
    yield from columns([header, *rows], right=[1, 2, 4, 5]) if rows else ()


def set_space(
    client: Client,
    prefix: Prefix,
    quota: Annotated[
        str | None,
        Option(envvar="TENSORD_QUOTA", metavar="SIZE", help="Such as 2GiB.", show_default="none"),
    ] = None,
    evict: Annotated[
        bool,
        Option("--evict", envvar="TENSORD_EVICT", help="When full, delete what was used least."),
    ] = False,
) -> None:
    """Give a prefix a policy, in place of any that it has."""
    before = client.store.spaces()
    space = client.store.set_space(prefix, quota=quota, evict=evict)
    lines = list(space_lines([space]))
    for old in (one for one in before if one.prefix == space.prefix):
        if old.quota is not None and quota is None:
            lines.append(f"its quota of {format_size(old.quota)} is gone, as --quota was not given")
        if old.evict and not evict:
            lines.append("it no longer evicts, as --evict was not given")
    client.report(asdict(space), lines)


def remove_space(client: Client, prefix: Prefix) -> None:
    """End a prefix's policy. Its tensors stay."""
    client.store.remove_space(prefix)
    client.report({"removed": prefix}, [f"{prefix or 'the whole store'} is no space any more"])


def touch(
    client: Client,
    name: Annotated[str, Argument(metavar="NAME", help="A name or a prefix.")],
    ttl: Annotated[
        float | None,
        Option(envvar="TENSORD_TTL", metavar="SECONDS", help="Delete them so long from now."),
    ] = None,
) -> None:
    """Count tensors as just used, so that they are evicted and spilled last."""
    touched = client.store.touch(name, ttl=ttl)
    client.report({"touched": touched}, [f"touched {counted(touched, 'tensor')}"])
