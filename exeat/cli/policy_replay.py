"""Judge the recorded requests under a candidate configuration, and show what would change.

Exits 1 if any would, or if the log lacks what is needed to tell. Only the policy's verdicts are
compared: a request that ran out of budget or failed upstream is no change. Nothing is sent.
"""

import argparse
import asyncio
import time
from dataclasses import asdict, fields
from datetime import UTC, datetime

from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.config import load
from exeat.home import state_home
from exeat.terminal import counted, note
from exeat.toolkit.recorded import Recording, Scope
from exeat.toolkit.replay import Change, Report, replay, unrecorded
from exeat.trust import guarded_disk
from policies.policy import Policy
from policies.units import parse_duration

EXAMPLES = """\
  exeat policy replay -c candidate.yaml
  exeat policy replay --agent reviewer --since 7d --format jsonl
"""

FIELDS = [each.name for each in fields(Change)]
TABLE = (
    Column("AGENT", lambda row: row["agent"]),
    Column("WAS", lambda row: row["was"]),
    Column("NOW", lambda row: row["now"], alarming=lambda row: row["now"] != "allow"),
    Column("COUNT", lambda row: f"{row['count']:,}", right=True),
    Column("REQUEST", lambda row: row["request"]),
    Column("WHY", lambda row: row["reason"]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_records(parser)
    listing.add_format(parser)


def add_records(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", metavar="NAME", help="only this agent and its descendants")
    add("--since", metavar="WHEN", type=_moment, default=0, help="as in 7d or 2026-03-01 (UTC)")
    add("--project", metavar="NAME", help="whose records to read (default: the configuration's)")


def run(args: argparse.Namespace) -> int:
    config, home = load(args.config), state_home()
    for warning in config.warnings:
        note(f"warning: {warning}")
    policy = Policy.load(
        config.policy.model_copy(update={"shadow": None}), home / "cache", guarded_disk(home)
    )
    scope = Scope(args.project or config.project, args.agent, args.since)
    recording = Recording(home, scope)
    report = asyncio.run(replay(recording, config, policy))

    changes = sorted(report.changes.values(), key=lambda each: (each.agent, each.now, -each.count))
    listing.write(map(asdict, changes), args.format, FIELDS, TABLE)
    for remark in unrecorded(config, policy):
        note(remark)
    for remark, count in report.caveats.items():
        note(f"{counted(count, 'request')} {remark}")
    for remark, count in recording.skipped.items():
        note(f"not replayed: {counted(count, 'request')} that {remark}")
    note(_summary(report) if report.judged else nothing_recorded(scope))
    return 1 if changes else 0


def nothing_recorded(scope: Scope) -> str:
    of = f" of {scope.agent}" if scope.agent else ""
    when = " in that time" if scope.since else ""
    return (
        f"no requests{of} are recorded for the project {scope.project}{when}; "
        "`exeat audit --all-projects` lists the projects, and --project names one"
    )


def _summary(report: Report) -> str:
    changes, of = report.changes.values(), counted(report.judged, "request")
    if not changes:
        return f"nothing would change for {of}"
    unknown = sum(each.count for each in changes if each.now == "unknown")
    certain = sum(each.count for each in changes) - unknown
    agents = counted(len({each.agent for each in changes}), "agent")
    return (
        f"of {of}, {certain:,} would change{f' and {unknown:,} may' * bool(unknown)}, for {agents}"
    )


def _moment(text: str) -> float:
    try:
        if text[4:5] != "-":
            return time.time() - parse_duration(text)
        when = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time; write it like 7d, 90m, 2026-03-01 or 2026-03-01T09:00+01:00"
        ) from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
