"""Long journals, made fast: real chains, real hashes and signed heads, and made-up traffic.

    python -m bench.journals FOLDER RECORDS

The same size and seed give the same requests. `exeat audit verify` passes on the result.
"""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from orjson import dumps

from broker.chains import Chain
from broker.config import AgentConfig
from broker.journal import SEGMENT_SIZE
from broker.minting import mint
from broker.segments import Segments

PROJECT = "bench"
DAYS = 30
A_SANDBOX = 2000  # requests, on average
SANDBOXES_A_WRITER = 50
TASKS = 40
LAUNCHERS = ("ops", "ci", "release", "nightly")


class Site(NamedTuple):
    host: str
    weight: int
    method: str
    path: str
    sent: int  # at most
    received: int
    secret: str = ""
    code: str | None = None


SITES = (
    Site("api.github.com", 300, "GET", "/repos/acme/app/issues/{}", 900, 40_000, "github"),
    Site("api.github.com", 20, "POST", "/repos/acme/app/issues/{}/comments", 4000, 3000, "github"),
    Site("api.model.example", 300, "POST", "/v1/messages", 90_000, 20_000, "model"),
    Site("packages.example", 250, "GET", "/simple/package-{}/", 500, 900_000),
    Site("docs.example", 95, "GET", "/guide/page-{}.html", 500, 80_000),
    Site("deploy.example", 2, "POST", "/v2/releases/{}", 9000, 900, "deploy"),
    Site("telemetry.example", 25, "POST", "/collect", 0, 0, code="not_allowed"),
    Site("paste.example", 3, "PUT", "/p/{}", 0, 0, code="not_allowed"),
    Site("api.github.com", 5, "GET", "/repos/acme/payroll/{}", 0, 0, code="denied_by_rule"),
)
_HOSTS = list(dict.fromkeys(site.host for site in SITES if not site.code))
_RIGHTS = {
    "allow": _HOSTS,
    "deny": [{"host": "api.github.com", "paths": ["/repos/acme/payroll/**"]}],
    "secrets": ["github", "model", "deploy"],
}
AGENTS = {
    name: AgentConfig.model_validate(_RIGHTS | ({"parent": parent} if parent else {}))
    for name, parent in (
        *(("lead", ""), ("reviewer", "lead"), ("tester", "lead"), ("writer", "lead")),
        *(("triage", ""), ("labeller", "triage")),
    )
}


def fill(
    home: Path,
    records: int,
    *,
    seed: int = 0,
    end: float | None = None,
    segment_size: int = SEGMENT_SIZE,
) -> int:
    """Add about `records`, over the `DAYS` before `end`. Returns exactly how many were added."""
    traffic = _Traffic(home, records, random.Random(seed), time.time() if end is None else end)
    written = 0
    while written < records:
        writer = f"{traffic.random.getrandbits(64):016x}"
        with closing(Segments(home, writer, lambda: traffic.now)) as segments:
            segment = segments.start()
            for number in range(1, SANDBOXES_A_WRITER + 1):
                if (left := records - written - segment.position.records) <= 0:
                    break
                if segment.position.size >= segment_size:
                    segments.finish(segment)
                    written += segment.position.records
                    segment = segments.start()
                for batch in batched(traffic.sandbox(writer, number, left), 2000):
                    segment.append(list(batch))
            segments.finish(segment)
            written += segment.position.records
    return written


class _Traffic:
    def __init__(self, home: Path, records: int, chance: random.Random, end: float) -> None:
        self.random = chance
        self.now = end - DAYS * 86400
        self._home, self._end = home, end
        self._pause = DAYS * 86400 * 1.9 / records
        self._most = max(10, min(2 * A_SANDBOX, records // 50))
        self._chains: dict[tuple[str, str | None], Chain] = {}
        self._ids = self._sandboxes = 0

    def sandbox(self, writer: str, number: int, records: int) -> Iterator[bytes]:
        """A context and its requests, in no more than one record over `records`."""
        chance = self.random
        task = f"T-{chance.randrange(TASKS)}" if chance.random() < 0.5 else None
        if (key := (chance.choice(list(AGENTS)), task)) not in self._chains:
            self._chains[key] = mint(self._home, PROJECT, AGENTS, *key)
        chain = self._chains[key]
        yield dumps(self._context(chain, number))
        fixed = {site: _fixed(site, len(chain.links)) for site in SITES}
        weights = [site.weight for site in SITES]
        for site in chance.choices(SITES, weights, k=chance.randint(1, self._most)):
            if (records := records - (1 if site.code else 2)) < 0:
                return
            self._ids += 1
            self.now = min(self._end, self.now + self._pause)
            its, share = f"{writer}-{self._ids}", chance.random()
            first = {"type": "decision", "time": self.now, "id": its, "context": number}
            yield dumps({**first, **fixed[site], "path": site.path.format(int(share * 1e5))})
            if not site.code:
                yield dumps(
                    {
                        "type": "outcome",
                        "time": self.now + share,
                        "id": its,
                        "status": 200 if share < 0.97 else 404,
                        "sent": 200 + int(share * site.sent),
                        "received": 200 + int(share * share * site.received),
                        "address": "192.0.2.10",
                    }
                )

    def _context(self, chain: Chain, number: int) -> dict[str, Any]:
        self._sandboxes += 1
        return {
            "type": "context",
            "time": self.now,
            "context": number,
            "issuer": chain.issuer,
            "project": chain.project,
            "agent": chain.path,
            "task": chain.task,
            "trust": chain.trust,
            "sandbox": f"box-{self._sandboxes}",
            "launched_by": self.random.choice(LAUNCHERS),
            "policy_revision": "5d41402abc4b",
            "runtime": "namespace",
            "isolation": "process",
            "profile": "",
            "chain": chain.id,
            "links": chain.tokens,
        }


def _fixed(site: Site, links: int) -> dict[str, Any]:
    places: list[str | None] = [None] * links
    if not site.code:
        places = [f"allow[{_HOSTS.index(site.host)}]"] * links
    elif site.code == "denied_by_rule":
        places[0] = "deny[0]"
    reason = {"reason": f"no rule allows {site.method} {site.host}"} if site.code else {}
    source = f"vault:secret/agents/{site.secret}#token"
    return {
        "code": site.code,
        "protocol": "https",
        "method": site.method,
        "host": site.host,
        "port": 443,
        "path": "",
        "query": [],
        "secrets": [[site.secret, source, "3"]] if site.secret else [],
        "detail": reason | {"rules": places},
    }


if __name__ == "__main__":
    print(f"{fill(Path(sys.argv[1]), int(sys.argv[2])):,} records")
