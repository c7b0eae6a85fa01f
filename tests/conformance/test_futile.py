"""A request that is allowed but sends nothing costs no bytes, so it can't be recorded without end.

The resolver and the network are fakes: no address here is ever sent a packet.
"""

import pytest

from tests.conformance.harness.doors import doors
from tests.conformance.harness.world import Site

pytestmark = doors(ways=["connect"])

GOOD, UNKNOWN, PRIVATE = (Site(f"{name}.test", 443, "https") for name in ("api", "none", "inner"))


@pytest.fixture
def gate(embed, world, monkeypatch):
    monkeypatch.setattr("sidecar.futility.BURST", 4)
    monkeypatch.setattr("sidecar.futility.A_SECOND", 0)
    gate = embed(world.config(lead={"allow": ["*"]}, upstream={"hosts": {}}))
    gate.exeat.answers = {"api.test": [["93.184.216.34"]], "inner.test": [["10.0.0.1"]]}
    return gate


def test_a_run_of_them_is_refused_before_it_is_allowed(gate):
    codes = [gate.refusal(gate.get(site)) for site in [UNKNOWN, PRIVATE] * 3]

    assert codes == ["dns_failed", "address_not_allowed"] * 2 + ["rate_limited"] * 2


def test_each_request_that_is_paid_for_makes_up_for_one(gate):
    assert [gate.get(site).status for site in [UNKNOWN, GOOD] * 6] == [502, 200] * 6


def test_time_makes_up_for_them(gate, monkeypatch):
    assert [gate.get(UNKNOWN).status for _ in range(5)][-1] == 429

    monkeypatch.setattr("sidecar.futility.A_SECOND", 1e6)

    assert gate.get(GOOD).status == 200
