"""The register of journal segments and their signed heads, kept apart from the segments.

A hash chain shows an edit but not a cut tail or a missing file. A signed head shows those.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jwt
import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.database import NewerFormat, open_database, transaction
from broker.keys import key_id
from broker.records import VERSION, Position

HEAD_TYPE = "exeat-head+jwt"
MIGRATIONS = (
    """
    CREATE TABLE heads (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        writer TEXT NOT NULL, state TEXT NOT NULL, token TEXT NOT NULL);
    CREATE INDEX open_heads ON heads (writer) WHERE state = 'open'
    """,
)

type State = Literal["open", "closed", "recovered", "pruned"]


class Head(NamedTuple):
    number: int  # in the order of registration, with no gaps
    writer: str
    state: State
    position: Position
    sidecar: str = ""  # the identity that shipped it, if a broker signs for another's writer
    part: int = 0  # and which of that writer's segments it is

    @property
    def segment(self) -> str:
        return f"{self.number:08d}-{self.writer}.jsonl"


class Heads:
    """Every method blocks."""

    def __init__(self, home: Path) -> None:
        self._db = open_database(home / "heads.db", MIGRATIONS)

    def close(self) -> None:
        self._db.close()

    def register(self, writer: str, sign: Callable[[Head], str]) -> Head:
        """Number a new, empty segment."""
        with transaction(self._db, durable=True):
            head = Head(self.count() + 1, writer, "open", Position())
            self._db.execute(
                "INSERT INTO heads (number, writer, state, token) VALUES (?,?,?,?)",
                (head.number, writer, head.state, sign(head)),
            )
        return head

    def advance(self, head: Head, token: str) -> None:
        """Only its own writer may move a head that is no longer open."""
        with transaction(self._db):
            self._db.execute(
                "UPDATE heads SET state = ?, token = ? WHERE number = ? AND (state = 'open' OR ?)",
                (head.state, token, head.number, head.state != "recovered"),
            )

    def count(self) -> int:
        """How many segments were ever registered."""
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'heads'").fetchone()
        return int(row[0]) if row else 0

    def token(self, number: int) -> str:
        row = self._db.execute("SELECT token FROM heads WHERE number = ?", (number,)).fetchone()
        return str(row[0]) if row else ""

    def numbers(self) -> Iterator[int]:
        last = 0
        query = "SELECT number FROM heads WHERE number > ? ORDER BY number LIMIT 1000"
        while page := [number for (number,) in self._db.execute(query, (last,))]:
            yield from page
            last = page[-1]

    def open_segments(self) -> list[tuple[int, str]]:
        return self._db.execute("SELECT number, writer FROM heads WHERE state = 'open'").fetchall()


def sign_head(head: Head, key: Ed25519PrivateKey, now: float) -> str:
    claims = {
        "v": VERSION,
        "iat": int(now),
        "number": head.number,
        "writer": head.writer,
        "state": head.state,
        "records": head.position.records,
        "size": head.position.size,
        "hash": head.position.hash.decode(),
    }
    if head.sidecar:
        claims |= {"sidecar": head.sidecar, "part": head.part}
    headers = {"typ": HEAD_TYPE, "kid": key_id(key.public_key())}
    return jwt.encode(claims, key, algorithm="EdDSA", headers=headers)


def verify_head(token: str, number: int, key: Ed25519PublicKey) -> Head | None:
    """The head of segment `number`, or None if `key` did not sign this as such."""
    try:
        signed = jwt.PyJWS().decode_complete(token, key, algorithms=["EdDSA"])
    except jwt.PyJWTError:
        return None
    if signed["header"].get("typ") != HEAD_TYPE:
        return None
    claims = orjson.loads(signed["payload"])
    if claims["v"] > VERSION:
        raise NewerFormat(f"the head of segment {number}", claims["v"], VERSION)
    return head_from(claims) if claims["number"] == number else None


def head_from(claims: Mapping[str, Any]) -> Head:
    position = Position(claims["records"], claims["size"], claims["hash"].encode())
    origin = claims.get("sidecar", ""), claims.get("part", 0)
    return Head(claims["number"], claims["writer"], claims["state"], position, *origin)
