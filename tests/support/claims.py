"""What the tests of the stores say to them."""

import orjson

from broker.approvals import Case
from broker.leases import Claim, Payer, Renewal
from policies.budgets import Budget

HOUR = "2026-03-01T12"


def payer(path="lead", project="acme", **budget):
    """The budget is the root's."""
    names = path.split("/")
    paths = dict.fromkeys("/".join(names[: n + 1]) for n in range(len(names)))
    return Payer.under("local", project, paths | {names[0]: Budget(**budget) if budget else None})


LEAD = payer(bytes=8000)


def renewal(lease="one", payer=LEAD, meter="bytes", hour=HOUR, last=False, serial=0, **claim):
    claim = Claim(
        **{"spent": 0, "ceiling": claim.get("spent", 0), "need": 1, "want": 10**6} | claim
    )
    return Renewal(lease, payer, hour, {meter: claim}, last, serial)


def ask(stores, writer, *args, **more):
    """The answer for the one meter. Raises a refusal."""
    [answer] = stores.ledger.renew(writer, [renewal(*args, **more)])
    if answer.refusal:
        raise answer.refusal
    [granted] = answer.granted.values()
    return granted


def join(stores, ttl=60):
    return stores.writers.register("node", ttl).id


def standing(stores, path="lead"):
    [account] = [each for each in stores.ledger.accounts() if each.agent == path]
    return account.bytes_used, account.bytes_reserved


def pass_time(stores, clock, seconds):
    """With the broker up and sweeping. Returns the writers that lapsed."""
    lapsed = stores.sweep()
    for _ in range(seconds):
        clock.now += 1
        lapsed += stores.sweep()
    return lapsed


def acts(stores, kind):
    archive = stores.archive
    records = [orjson.loads(line) for entry in archive.segments() for line in archive.lines(entry)]
    return [record for record in records if record["type"] == kind]


def case(writer, number=1, **changes):
    members = {"id": f"{number:012x}", "writer": writer, "time": 0, "expires": 120}
    members |= {"issuer": "local", "project": "acme", "agent": "lead/a", "links": ("f" * 64,)}
    members |= {"sandbox": "box", "launched_by": "ops", "likeness": "push", "summary": "a push"}
    members |= {"method": "POST", "url": "https://api.test/", "secrets": (), "asks": ("rule",)}
    members |= {"query": "private=query", "body": b"private\xff body", "body_is_whole": True}
    return Case(**members | changes)
