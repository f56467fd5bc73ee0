"""A set's status as a section of the page. Whatever is behind or slow comes first, and in red."""

from collections.abc import Sequence
from html import escape

from tensord._common.sizes import format_size
from tensord.results import PullInfo
from tensord.statuses import SetStatus
from tensord_server import status_text as text
from tensord_server.monitor.markup import code, table
from tensord_server.monitor.survey import MAX_ROWS

_PHASES = ("queued", "asking", "preparing", "deltas", "whole", "storing")
_SHOWN_SOURCES = 4
_SLOW_S = 1.0  # A longer pull is marked if it is still running.


def render_status(found: SetStatus) -> str:
    late_hosts = sum(bool(one.lag_versions or one.error) for one in found.hosts)
    late = sum(bool(one.lag_versions) for one in found.followers)
    marks = [
        _alert(found.state) if found.state in ("short", "lost") else "",
        _alert(f"{late_hosts} of {len(found.hosts)} hosts behind") if late_hosts else "",
        _alert(f"{late} of {len(found.followers)} followers behind") if late else "",
    ]
    summary = " ".join(filter(None, marks)) or f'<span class="dim">{escape(found.state)}</span>'
    versions = [
        (
            str(one.revision),
            code(one.tag),
            " ".join(code(f"{key}={value}") for key, value in sorted(one.attrs.items())),
            format_size(one.nbytes),
        )
        for one in found.versions
        if one.is_kept
    ]
    hosts = [
        (
            code(one.address or "this server") + " <em>draining</em>" * one.is_draining,
            "?" if one.error else code(found.label(one.revision)),
            _alert("no answer") if one.error else _lag(one.lag_versions, one.lag_seconds),
        )
        for one in sorted(found.hosts, key=lambda one: (not one.error, -one.lag_versions))
    ]
    followers = [
        (
            code(one.name),
            code(one.server or "this server"),
            code(found.label(one.revision)),
            _lag(one.lag_versions, one.lag_seconds),
        )
        for one in sorted(found.followers, key=lambda one: -one.lag_versions)
    ]
    html = _table(("follower", "host", "has", "lag"), followers)
    html += _table(("host", "has", "lag"), hosts) + _timeline(found)
    html += _table(("revision", "tag", "attrs", "size"), versions)
    title = f'<div class="title"><h2>{code(found.prefix)}</h2>{summary}</div>'
    return f'<section class="status">{title}{html}</section>\n'


def _timeline(found: SetStatus) -> str:
    pulls = [(host.address, pull) for host in found.hosts for pull in host.pulls]
    if not pulls:
        return ""
    pulls.sort(key=lambda pair: -pair[1].seconds)
    rows = [
        (
            code(address) + "<br>" + code(found.label(pull.revision) if pull.revision else "new"),
            _bar(pull, pulls[0][1].seconds) + _outcome(pull),
            "<br>".join(
                f"{code(x.address)} {text.source(x)}" for x in pull.sources[:_SHOWN_SOURCES]
            )
            + f"<p>{escape(text.remark(pull))}</p>",
        )
        for address, pull in pulls
    ]
    legend = "".join(f'<span><i class="{name}"></i>{name}</span> ' for name in _PHASES)
    return _table(("last update", "timeline", "sources, slowest first"), rows) + f"<p>{legend}</p>"


def _bar(pull: PullInfo, longest_s: float) -> str:
    parts, start = [], 0.0
    for phase in pull.phases:
        share, name = phase.seconds / (longest_s or 1), escape(phase.name)
        parts.append(
            f'<rect class="{name}" x="{start:.2%}" width="{share:.2%}" height="100%">'
            f"<title>{name} {text.duration(phase.seconds)}</title></rect>"
        )
        start += share
    return f'<svg class="timeline" role="img">{"".join(parts)}</svg>'


def _outcome(pull: PullInfo) -> str:
    is_bad = pull.error or (pull.is_running and pull.seconds > _SLOW_S)
    return _alert(text.outcome(pull)) if is_bad else text.outcome(pull)


def _lag(versions: int, seconds: float) -> str:
    return _alert(text.lag(versions, seconds)) if versions else "none"


def _alert(words: str) -> str:
    return f'<em class="alert">{escape(words)}</em>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    more = f"<p>And {len(rows) - MAX_ROWS:,} more, which <code>tensord status</code> lists.</p>"
    return table(header, rows[:MAX_ROWS], ()) + more * (len(rows) > MAX_ROWS) if rows else ""
