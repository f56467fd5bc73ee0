"""The words for a set's status, which the command line and the page share."""

from tensord._common.sizes import format_size
from tensord.results import PullInfo, PullSource


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def lag(versions: int, seconds: float) -> str:
    """Returns "" for one that is up to date."""
    if not versions:
        return ""
    return f"{versions} version{'s' * (versions > 1)} behind" + f" for {duration(seconds)}" * bool(
        seconds
    )


def source(one: PullSource) -> str:
    kind = "as deltas" if one.is_delta else "whole"
    return f"{format_size(one.nbytes)} {kind} at {format_size(int(one.rate))}/s"


def outcome(pull: PullInfo) -> str:
    if pull.is_running:
        return f"pulling for {duration(pull.seconds)}"
    return f"{'failed after' if pull.error else 'took'} {duration(pull.seconds)}"


def phases(pull: PullInfo) -> str:
    return ", ".join(f"{x.name} {duration(x.seconds)}" for x in pull.phases if x.seconds >= 0.0005)


def remark(pull: PullInfo) -> str:
    return pull.error or (pull.why_whole and f"whole, because {pull.why_whole}")
