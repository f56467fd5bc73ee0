"""A survey as one self-contained HTML page.

Names come from clients, so each passes through `code`. The policy is a second guard: it allows
this one style sheet, and no script, frame, form or request.
"""

import base64
import hashlib
import heapq
import time
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from importlib.resources import files

from tensord._common.sizes import format_size
from tensord.results import ClusterInfo, PinInfo, QueueStats
from tensord_server.defaults import PACKED
from tensord_server.monitor.markup import code, table
from tensord_server.monitor.survey import MAX_ROWS, SCAN_NAMES, Cell, PlaceView, Survey
from tensord_server.pin_summary import Reader
from tensord_server.rpc.clients import Client

_REFRESH_S = 10
_SHOWN_REPLICAS = 4
_SHOWN_CLIENTS = 100
_LEGEND = {"live": "live", "f1": "partly filled", "pinned": "pinned", "cached": "cached"}

_STYLE = (files("tensord_server.monitor") / "page.css").read_text()
_STYLE_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_DIGEST}'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def render(
    survey: Survey, version: str, cluster: str = "", clients: Sequence[Client] = (), sets: str = ""
) -> str:
    """`cluster` and `sets` are sections that have been rendered already."""
    summary = f"{version} · tensors: {survey.tensors:,} · parked waits: {survey.waits:,}"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>tensord</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="{_REFRESH_S}"><link rel="icon" href="data:,">
<style>{_STYLE}</style></head><body>
<header><h1>tensord</h1><span class="dim">{escape(summary)}</span>
<a href="metrics">metrics</a></header>
{sets}{"".join(map(_place, survey.places))}
{cluster}{_spaces(survey)}{_drafts(survey)}{_history(survey)}
<section id="largest"><h2>Largest tensors</h2>{_largest(survey)}</section>
<section id="pins"><h2>Who pins what</h2>{_pins(survey)}</section>
<section id="clients"><h2>Clients</h2>{_clients(clients)}</section>
</body></html>
"""


def render_cluster(cluster: ClusterInfo, failure: str) -> str:
    servers = [
        (
            code(address),
            f"{len(cluster.sets_on(address)):,}",
            format_size(cluster.bytes_on(address)),
        )
        for address in cluster.servers
    ]
    worst_first = sorted(cluster.sets, key=lambda one: one.state == "ok")
    sets = [
        (
            code(one.prefix),
            str(one.revision),
            f"{one.tensors:,}",
            format_size(one.nbytes),
            f"{one.replicas} of each of {one.shards} shards"
            if one.shards
            else f"{len(one.holders)} of {one.replicas}",
            one.state if one.state == "ok" else f"<em>{one.state}</em>",
            "<br>".join(map(code, one.holders[:_SHOWN_REPLICAS]))
            + " …" * (len(one.holders) > _SHOWN_REPLICAS),
        )
        for one in worst_first
    ]
    html = f"<p>As last seen, because {code(failure)}</p>" if failure else ""
    html += table(("server", "sets", "size"), servers[:MAX_ROWS], figures=[1, 2])
    header = ("set", "revision", "tensors", "size", "replicas", "state", "on")
    html += table(header, sets[:MAX_ROWS], figures=[2, 3, 4]) if sets else "<p>No sets.</p>"
    if max(len(servers), len(sets)) > MAX_ROWS:
        html += "<p>There are more, which <code>tensord cluster</code> lists.</p>"
    return f'<section id="cluster"><h2>Cluster</h2>{html}</section>\n'


def render_queues(queues: Sequence[QueueStats]) -> str:
    rows = [
        (
            code(one.name),
            f"{one.waiting:,} of {one.capacity:,}",
            f"{one.taken:,}",
            f"<em>{one.set_aside:,}</em>" if one.set_aside else "0",
            f"{one.acknowledged:,}",
            f"{one.stale:,}",
            format_size(one.nbytes),
            "<br>".join(
                f"{code(name)} {age:,.0f} s ago"
                for name, age in list(one.producers.items())[-_SHOWN_REPLICAS:]
            ),
        )
        for one in queues[:MAX_ROWS]
    ]
    header = "queue", "waiting", "taken", "set aside", "acknowledged", "stale", "size"
    html = table((*header, "longest silent producers"), rows, figures=range(1, 7))
    if len(queues) > len(rows):
        html += "<p>There are more, which <code>tensord queues</code> lists.</p>"
    return f'<section id="queues"><h2>Queues</h2>{html}</section>\n' if rows else ""


def _place(view: PlaceView) -> str:
    stats = view.stats
    figures = {
        "allocated": stats.allocated_bytes,
        "reserved": stats.reserved_bytes,
        "pinned": stats.pinned_bytes,
        "releasable": stats.releasable_bytes,
        "fragmented": stats.fragmented_bytes,
        "heap": stats.heap_bytes,
        "history": stats.history_bytes,
        "drafts": stats.draft_bytes,
        "peak reserved": stats.peak_reserved_bytes,
        "moved so far": stats.moved_bytes,
        "spilled so far": stats.spilled_bytes,
    }
    listed = "".join(
        f"<div><dt>{k}</dt><dd>{format_size(n)}</dd></div>" for k, n in figures.items()
    )
    layers = {
        "cached": stats.reserved_bytes,
        "partly": stats.allocated_bytes + stats.fragmented_bytes,
        "live": stats.allocated_bytes,
    }
    bar = "".join(
        f'<rect class="{kind}" height="100%" width="{nbytes / stats.capacity_bytes:.2%}"/>'
        for kind, nbytes in layers.items()
    )
    share = stats.allocated_bytes / stats.capacity_bytes
    return (
        f'<section><div class="title"><h2>{escape(stats.place)}</h2><span class="dim">'
        f"{share:.0%} of {format_size(stats.capacity_bytes)} allocated</span></div>"
        f'<svg class="bar" aria-hidden="true">{bar}</svg><dl>{listed}</dl>{_map(view)}</section>\n'
    )


def _map(view: PlaceView) -> str:
    if not view.cells:
        return "<p>No page is reserved.</p>"
    cells = "".join(f'<i class="{_state(cell)}"></i>' for cell in view.cells)
    legend = "".join(f'<span><i class="{k}"></i>{label}</span> ' for k, label in _LEGEND.items())
    return (
        f'<div class="map" role="img" aria-label="memory map">{cells}</div><p>{legend}'
        f"Reserved pages in address order, {format_size(view.cell_bytes)} a cell.</p>"
    )


def _state(cell: Cell) -> str:
    if cell.pinned:
        return "pinned"
    return "live" if cell.fill >= PACKED else f"f{int(cell.fill * 3)}" if cell.fill else "cached"


def _spaces(survey: Survey) -> str:
    rows = [
        (
            code(space.prefix) if space.prefix else "the whole store",
            f"{usage.tensors:,}",
            format_size(usage.held_bytes),
            format_size(space.charged_bytes),
            "none" if space.quota is None else format_size(space.quota),
            f"{space.evictions:,}, {format_size(space.evicted_bytes)}" if space.evict else "off",
            f"{space.refusals:,}",
        )
        for space, usage in survey.spaces
    ]
    header = ("space", "tensors", "held", "charged", "quota", "evictions", "refusals")
    html = table(header, rows, figures=range(1, 7)) + _more(survey.space_count - len(rows))
    return f'<section id="spaces"><h2>Spaces</h2>{html}</section>' if rows else ""


def _clients(clients: Sequence[Client]) -> str:
    def cost(client: Client) -> tuple[float, int]:
        return client.streaming_s, client.calls

    rows = [
        (
            code(client.owner.process),
            str(client.owner.pid or "-"),
            client.transport,
            f"{client.calls:,}" + f" <em>{client.open_calls} open</em>" * (client.open_calls > 0),
            format_size(client.received_bytes),
            format_size(client.sent_bytes),
            f"{format_size(int(client.streamed_bytes / client.streaming_s))}/s"
            if client.streaming_s
            else "-",
            str(timedelta(seconds=int(time.monotonic() - client.last_call))),
        )
        for client in heapq.nlargest(_SHOWN_CLIENTS, clients, key=cost)
    ]
    if not rows:
        return "<p>No client is connected.</p>"
    header = ("process", "pid", "transport", "calls", "from it", "to it", "speed", "last call")
    more = f" There are {len(clients) - len(rows):,} more." * (len(clients) > len(rows))
    note = f"<p>Those whose transfers have taken longest come first.{more}</p>"
    return table(header, rows, figures=range(3, 8)) + note


def _drafts(survey: Survey) -> str:
    rows = [
        (
            code(draft.prefix),
            code(draft.tag),
            f"{draft.joined} of {draft.writers}",
            str(draft.finished),
            f"{draft.tensors:,}",
            format_size(draft.nbytes),
            str(timedelta(seconds=int(draft.age_seconds))),
        )
        for draft in survey.drafts[:MAX_ROWS]
    ]
    header = ("set", "tag", "writers", "finished", "tensors", "size", "age")
    html = table(header, rows, figures=range(2, 7)) + _more(len(survey.drafts) - len(rows))
    return f'<section id="drafts"><h2>Open drafts</h2>{html}</section>' if rows else ""


def _history(survey: Survey) -> str:
    rows = [
        (code(one.prefix), str(one.revision), f"{one.tensors:,}", format_size(one.nbytes))
        for one in survey.retained
    ]
    html = table(("set", "revision", "tensors", "size"), rows, figures=[2, 3])
    html += _more(survey.retained_count - len(rows))
    return f'<section id="history"><h2>Retained versions</h2>{html}</section>' if rows else ""


def _more(count: int) -> str:
    return f"<p>And {count:,} more, which <code>tensord top</code> lists.</p>" if count else ""


def _largest(survey: Survey) -> str:
    rows = [
        (
            code(name),
            escape(str(tensor.dtype)),
            escape(str(list(tensor.shape))),
            escape(tensor.place) + " <em>spilled</em>" * tensor.holder.is_spilled,
            format_size(tensor.nbytes),
        )
        for name, tensor in survey.largest
    ]
    header = ("name", "dtype", "shape", "place", "size")
    html = table(header, rows, figures=[4]) if rows else "<p>No tensor has memory.</p>"
    if survey.is_partial:
        html += f"<p>The largest found so far: each refresh looks at {SCAN_NAMES:,} more names.</p>"
    return html


def _pins(survey: Survey) -> str:
    if not survey.readers:
        return "<p>Nothing is pinned.</p>"
    rows = [
        (
            code(reader.process),
            str(reader.pid or "-"),
            escape(reader.place),
            _pinned_names(reader),
            format_size(reader.nbytes),
            format_size(reader.deleted_bytes),
            str(timedelta(seconds=int(reader.oldest_seconds))),
        )
        for reader in survey.readers
    ]
    header = ("process", "pid", "place", "tensors", "pinned", "of that, deleted", "oldest pin")
    html = table(header, rows, figures=[4, 5, 6])
    if more := survey.reader_count - len(rows):
        html += f"<p>And {more:,} more, which <code>tensord pins</code> lists.</p>"
    return html


def _pinned_names(reader: Reader) -> str:
    lines = [_pinned_name(pin) for pin in reader.largest]
    if more := reader.pins - len(lines):
        lines.append(f'<span class="dim">and {more:,} more</span>')
    return "<br>".join(lines)


def _pinned_name(pin: PinInfo) -> str:
    name = code(pin.name) if pin.name else "(an expression)"
    marks = {"mutable": pin.mutable, "deleted": pin.deleted}
    return name + "".join(f" <em>{mark}</em>" for mark, applies in marks.items() if applies)
