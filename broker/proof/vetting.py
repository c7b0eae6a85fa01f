"""Which records a sidecar may ship. Its host may be hostile, and readers trust what is stored."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import orjson
from pydantic import ConfigDict, Field, Strict, TypeAdapter, ValidationError, with_config

from broker.chains import MAX_DEPTH
from broker.keys import decode
from broker.proof.shelf import Account
from broker.records import VERSION

NOBODY = ("-", "unbound")  # the issuer and agent under which an empty door's refusals are kept

_Time = Annotated[float, Field(ge=0, lt=2**34)]
_Number = Annotated[int, Field(ge=0, lt=2**31)]
_Bytes = Annotated[int, Field(ge=0, lt=2**48)]
_Name = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=2048)]
_Id = Annotated[str, Field(pattern=r"^[0-9a-f]+-[0-9]{1,18}$")]
_Secret = Annotated[tuple[str, str, str | int | None], Strict(False)]
_strictly = with_config(ConfigDict(strict=True))


@_strictly
class _Record(TypedDict):
    time: _Time


class _Header(_Record):
    type: Literal["segment"]
    v: Annotated[int, Field(ge=1, le=VERSION)]
    number: int
    writer: str


class _OfAgent(_Record):
    issuer: _Name
    project: _Name
    agent: _Name
    task: str | None
    chain: str
    trust: str
    sandbox: str
    launched_by: str
    runtime: str
    isolation: str
    profile: str


class _Context(_OfAgent):
    type: Literal["context"]
    context: _Number
    policy_revision: str
    links: Annotated[list[str], Field(min_length=1, max_length=MAX_DEPTH)]


class _Usage(_OfAgent):
    type: Literal["usage"]
    lease: str


class _Decision(_Record):
    type: Literal["decision"]
    id: _Id
    context: _Number
    code: str | None
    protocol: str
    method: str
    host: str
    port: _Number
    path: str
    query: list[str]
    secrets: list[_Secret | Literal["…"]]  # as a clipped list ends
    detail: dict[str, Any] | None


class _Outcome(_Record):
    type: Literal["outcome"]
    id: _Id
    status: _Number | None
    sent: _Bytes
    received: _Bytes
    address: str
    code: NotRequired[str | None]
    refused: NotRequired[bool]
    scrubbed: NotRequired[bool]


class _Count(_Record):
    type: Literal["count"]
    id: _Id
    context: _Number
    code: str
    count: _Number


class _Gap(_Record):
    type: Literal["gap"]
    refusals: _Bytes
    others: _Bytes


class _Sandbox(_Record):
    type: Literal["sandbox"]
    act: str
    issuer: NotRequired[_Name | None]
    project: NotRequired[_Name | None]
    agent: NotRequired[_Name | None]


type _Shipped = _Header | _Context | _Usage | _Decision | _Outcome | _Count | _Gap | _Sandbox
_SHAPE: TypeAdapter[_Shipped] = TypeAdapter(Annotated[_Shipped, Field(discriminator="type")])


def vet(line: bytes, writer: str, part: int | None, entitled: Callable[[Account], bool]) -> None:
    """Raises `ValueError`. `part` is given for a segment's first line, and only for that."""
    record = _parsed(line)
    kind = record.get("type")
    try:
        known = _SHAPE.validate_python(record)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise ValueError(f"a sidecar may not write a record of type {kind!r:.40}") from None
        raise ValueError(f"its {first['loc'][1]} is not valid: {first['msg']}") from None
    unknown = record.keys() - known.keys() - {"hash", "clipped"}
    if unknown and kind not in ("usage", "sandbox"):  # whose members depend on the runtime or act
        raise ValueError(f"it has the unknown member {min(unknown)!r:.40}")
    if not line.startswith(b'{"type":'):
        raise ValueError("it does not start with its type")
    header = (record["writer"], record["number"]) if kind == "segment" else None
    if header != (part and (writer, part)):
        raise ValueError("a segment has one header, on its first line, with its writer and part")
    if "id" in known and not record["id"].startswith(f"{writer}-"):
        raise ValueError("its id is another writer's")
    if record.get("agent") or record.get("issuer") or kind in ("context", "usage"):
        _check_agent(record, entitled)


def _check_agent(record: dict[str, Any], entitled: Callable[[Account], bool]) -> None:
    issuer, project, agent = (record.get(name) or "" for name in ("issuer", "project", "agent"))
    names = agent.split("/")
    above = ("/".join(names[:depth]) for depth in range(1, min(len(names), MAX_DEPTH) + 1))
    if (issuer, agent) != NOBODY and not any(entitled((issuer, project, path)) for path in above):
        raise ValueError(f"this sidecar was never bound to the agent {agent!r:.200}")
    if record["type"] == "context" and names != list(map(_subject, record["links"])):
        raise ValueError("its links are not those of its agent")


def _subject(link: str) -> object:
    try:
        return orjson.loads(decode(link.split(".")[1]))["sub"]
    except (ValueError, LookupError, TypeError):
        return None


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record: dict[str, Any] = orjson.loads(line)
        if orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) != line:
            json.loads(line, object_pairs_hook=_refuse_repeats)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError, RecursionError):
        raise ValueError("it is not JSON, or is nested too deeply") from None
    return record


def _refuse_repeats(members: list[tuple[str, object]]) -> None:
    """Parsers differ on which of two members with one name counts."""
    if len(dict(members)) < len(members):
        raise ValueError("it has two members with one name")
