"""What a sandbox was refused, in a few lines, for the person who launched it."""

from collections.abc import Sequence

from exeat.terminal import counted, printable
from policies.errors import Code
from sidecar.caller import Tally

MAX_KINDS = 5


def summarise(tallies: Sequence[Tally], total: int, *, ad_hoc: bool = False) -> str:
    """The commonest kinds first. `total` also counts those for which there was no room."""
    if not total:
        return ""
    shown = sorted(tallies, key=lambda tally: -tally.count)[:MAX_KINDS]
    failed = any(tally.code.status in (502, 504) for tally in tallies)
    lines = [f"exeat: {counted(total, 'request')} {'refused or failed' if failed else 'refused'}"]
    for tally in shown:
        # The others have its code, method and host, but may be for other paths.
        first = " (the first of them)" if tally.count > 1 else ""
        lines.append(f"  {tally.count:>3}x {tally.code}: {tally.reason}{first}")
        if fix := _fix(tally, ad_hoc):
            lines.append(f"       {fix}")
    if rest := total - sum(tally.count for tally in shown):
        lines.append(f"  and {rest:,} more; `exeat audit` lists them")
    return "\n".join(map(printable, lines))


def for_the_operator(hint: str) -> str:
    """A hint is written for the agent, which must ask the person who is reading it now."""
    return hint.replace("ask the operator to ", "")


def _fix(tally: Tally, ad_hoc: bool) -> str:
    if ad_hoc and tally.code is Code.NOT_ALLOWED and tally.method != "CONNECT":
        return f"add --allow {tally.destination.removesuffix(':443').removesuffix(':80')}"
    return for_the_operator(tally.hint)
