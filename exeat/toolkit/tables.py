"""A table of requests and the decisions expected of them, as a team writes it in YAML."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from exeat.config import document
from exeat.config.document import MAX_BYTES, Problem
from exeat.config.problems import failure, in_words
from exeat.spelling import suggest
from exeat.toolkit.places import Place
from policies.errors import Code, ExeatError
from policies.model import LOWER_CASE, ONE_OR_MANY, Model, Name
from policies.units import format_size

VERSION = 1
SHARED = ("agent", "at")  # keys that the top level may give for every case


def parse_moment(text: object) -> float:
    """With no zone, a table would pass on one machine and fail on the next."""
    try:
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|Z)$", "Z", str(text).strip().upper()))
    except ValueError:
        raise ValueError(f"{text!r} is not a time; write it like 2030-01-07T09:30:00Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{text!r} has no zone; end it with Z, or an offset like +01:00")
    if not 1970 <= moment.year < 2262:  # Rego counts nanoseconds in 64 bits
        raise ValueError("the year must be from 1970 to 2261")
    return moment.timestamp()


def _request(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_-]+\s+(?i:https?|tcp|tls)://\S+", text.strip()):
        raise ValueError("write a method and a URL, like GET https://api.example.com/v1/items")
    return " ".join(text.split())


def _code(text: str) -> str:
    if text not in Code:
        raise ValueError(f"this is not a refusal's code; {suggest(text, Code, 'codes')}")
    return text


Moment = Annotated[float, BeforeValidator(parse_moment)]
Word = Annotated[str, Field(min_length=1)]
Words = Annotated[tuple[Word, ...], ONE_OR_MANY]


class Case(Model):
    name: str | None = None
    agent: str | None = None
    task: Name | None = None
    request: Annotated[str, AfterValidator(_request)]
    secrets: Words = ()
    push: Words = ()
    graphql: Word | None = None
    mcp: Words = ()
    jsonrpc: Words = ()
    trust: Annotated[Literal["verified", "unverified"] | None, LOWER_CASE] = None
    runtime: str = ""
    launched_by: str = ""
    at: Moment | None = None
    expect: Annotated[Literal["allow", "deny", "ask"], LOWER_CASE]
    code: Annotated[Annotated[str, AfterValidator(_code)] | None, LOWER_CASE] = None
    reason: Word | None = None
    """Text that the refusal, or the call for approval, must hold."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.code and self.expect != "deny":
            raise ValueError("only a refusal has a code; write expect: deny, or remove code")
        if self.reason and self.expect == "allow":
            raise ValueError("an allowed request has no reason; remove it")
        return self


class _Top(Model):
    version: int
    agent: str | None = None
    at: Moment | None = None
    cases: Annotated[tuple[object, ...], ONE_OR_MANY]


class Row(NamedTuple):
    place: Place
    case: Case


def read_table(path: Path) -> list[Row]:
    """Every case, or an `ExeatError` with every problem."""
    root, problems = _document(path)
    try:
        top = _Top.model_validate(root.value)
    except ValidationError as error:
        line = root.locate(error.errors()[0]["loc"])[0]
        raise failure(path, [*problems, Problem(line, "", in_words(error, _Top))]) from None
    if not top.cases:
        problems.append(Problem(root.locate(["cases"])[0], "cases", "this is empty; add a case"))
    rows = []
    for index, written in enumerate(top.cases):
        try:
            case = Case.model_validate(written)
        except ValidationError as error:
            # A misspelt key comes last, after the missing one that it was meant to be.
            line = root.locate(("cases", index, *error.errors()[-1]["loc"]))[0]
            words = in_words(error, Case).removeprefix("the top level: ")
            problems.append(Problem(line, "", words))
        else:
            shared = {key: getattr(top, key) for key in SHARED if getattr(case, key) is None}
            place = Place(path, root.locate(("cases", index))[0])
            rows.append(Row(place, case.model_copy(update=shared)))
    if problems:
        raise failure(path, problems)
    return rows


def _document(path: Path) -> tuple[document.Node, list[Problem]]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ExeatError(f"{path} is over {format_size(MAX_BYTES)}", "split the table")
    try:
        root, problems = document.read(data)
    except document.Unreadable as error:
        raise failure(path, [error.problem]) from None
    version = str(root.value.get("version")) if isinstance(root.value, dict) else ""
    if version != str(VERSION):
        text = f"a table starts with version: {VERSION}, and lists its rows under cases:"
        if re.fullmatch("[2-9]|[1-9][0-9]+", version):
            text = f"this table is of version {version}, which is newer than this exeat; upgrade"
        raise failure(path, [Problem(root.locate(["version"])[0], "", text)])
    return root, problems
