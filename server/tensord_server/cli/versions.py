"""`history` and `rollback`: the commands about a set's versions."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

from typer import Argument, Option

from tensord import DraftInfo, VersionInfo
from tensord._common.sizes import format_size
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns

Prefix = Annotated[str, Argument(metavar="PREFIX", help="The set.")]

_ATTRS_CHARS = 60  # JSON has them whole.


def history(client: Client, prefix: Prefix) -> None:
    """List a set's newest version and those that the server retains."""
    versions = client.store.history(prefix)
    rows = [(str(v.revision), f"{v.tensors:,}", format_size(v.nbytes), _attrs(v)) for v in versions]
    lines = columns([("REVISION", "TENSORS", "SIZE", "ATTRS"), *rows], right=[1, 2])
    client.report(list(map(asdict, versions)), lines)


def _attrs(version: VersionInfo) -> str:
    """The user's own, and not those in which tensord describes a tree or a checkpoint."""
    own = sorted(item for item in version.attrs.items() if not item[0].startswith("tensord."))
    text = " ".join(f"{key}={value}" for key, value in own)
    return text if len(text) <= _ATTRS_CHARS else f"{text[:_ATTRS_CHARS]}..."


def rollback(
    client: Client,
    prefix: Prefix,
    revision: Annotated[int, Argument(metavar="REVISION", help="As `history` lists it.")],
    if_revision: Annotated[
        int | None,
        Option(envvar="TENSORD_IF_REVISION", help="Only if the set is at this revision now."),
    ] = None,
) -> None:
    """Make a retained version of a set the newest."""
    new = client.store.rollback(prefix, revision, if_revision=if_revision)
    client.report({"revision": new}, [f"rolled {prefix} back to {revision}, as revision {new}"])


def draft_lines(drafts: Sequence[DraftInfo]) -> Iterator[str]:
    rows = [
        (
            draft.prefix,
            draft.tag or "-",
            f"{draft.joined}/{draft.writers}",
            str(draft.finished),
            format_size(draft.nbytes),
            str(timedelta(seconds=int(draft.age_seconds))),
        )
        for draft in drafts
    ]
    header = ("DRAFT OF", "TAG", "WRITERS", "FINISHED", "SIZE", "AGE")
    yield from columns([header, *rows], right=[2, 3, 4, 5]) if rows else ()


def retained_lines(versions: Sequence[VersionInfo]) -> Iterator[str]:
    rows = [(v.prefix, str(v.revision), f"{v.tensors:,}", format_size(v.nbytes)) for v in versions]
    header = ("RETAINED", "REVISION", "TENSORS", "SIZE")
    yield from columns([header, *rows], right=[2, 3]) if rows else ()
