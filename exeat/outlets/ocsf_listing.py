"""`--format ocsf`, for the commands that list requests, acts and findings."""

import argparse
from collections.abc import Iterable, Sequence

from exeat.cli import listing
from exeat.outlets.config import Kind
from exeat.outlets.events import Event
from exeat.outlets.ocsf import VERSION, to_ocsf


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("table", "jsonl", "csv", "ocsf"),
        default="table",
        type=str.lower,
        help=f"jsonl and csv have every field; ocsf is OCSF {VERSION} events (default: table)",
    )


def write(kind: Kind, batches: Iterable[Sequence[listing.Row]]) -> int:
    events = ([to_ocsf(Event(kind, row)) for row in batch] for batch in batches)
    return listing.write_batches(events, "jsonl", (), ())
