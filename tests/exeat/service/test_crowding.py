"""No kind of caller can lock another out, or keep it waiting."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from exeat.office.local import LocalOffice
from exeat.service import authentication, lanes, oidc, serving
from exeat.service.credentials import Credentials
from exeat.service.errors import Unauthenticated
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Provider() as provider, pytest.MonkeyPatch.context() as patch:
        patch.setattr(authentication, "WINDOW", 10**9)
        patch.setattr(authentication, "MAX_FAILURES", 3)
        patch.setitem(lanes.THREADS, "auditors", 2)
        patch.setattr(serving, "CHORE_THREADS", 2)
        roles = [{"role": "auditor", "teams": "*", "users": "u-1"}]
        config = TWO_TEAMS | {"roles": roles, "service": {"oidc": provider.config}}
        with InProcess(tmp_path_factory.mktemp("fleet"), config, tls=False) as fleet:
            fleet.provider = provider
            yield fleet


class Jam:
    """Stands in for work that does not end until the test says so."""

    def __init__(self):
        self._entered, self._over = threading.Semaphore(0), threading.Event()

    def __call__(self, *_, **__):
        self._entered.release()
        self._over.wait(120)
        raise Unauthenticated("it is over")

    @contextmanager
    def held_by(self, callers, ask):
        with ThreadPoolExecutor(callers) as threads:
            try:
                for _ in range(callers):
                    threads.submit(ask)
                    assert self._entered.acquire(timeout=30)
                yield
            finally:
                self._over.set()


def sidecar_is_served(fleet):
    token = fleet.enrolment("web-1")
    plain = fleet.ask("POST", "/v1/sidecar/writers", token)
    on_the_loop = fleet.ask("POST", "/v1/sidecar/secrets", token, {"wants": []})
    return plain.status == on_the_loop.status == 200


def test_a_strangers_failures_lock_nobody_out(fleet):
    newcomers = fleet.enrolment("web-new"), fleet.provider.token()
    assert {fleet.ask("GET", "/v1/me", f"guess-{n}").status for n in range(6)} == {401}
    assert [fleet.ask("GET", "/v1/me", token).status for token in newcomers] == [200, 200]
    assert "exeat_broker_failed_sign_ins_total 6" in fleet.ask("GET", "/metrics").text


def test_an_address_that_keeps_failing_holds_few_threads_and_none_of_the_fleets(fleet, monkeypatch):
    assert sidecar_is_served(fleet)
    for number in range(authentication.MAX_FAILURES):
        fleet.ask("GET", "/v1/me", f"guess-{number}")
    jam, bearer, threads = Jam(), Credentials.bearer, []

    def checked(self, token):
        threads.append(threading.current_thread().name.partition("_")[0])
        return jam() if token == "guess" else bearer(self, token)

    monkeypatch.setattr(Credentials, "bearer", checked)
    with jam.held_by(2, lambda: fleet.ask("GET", "/v1/me", "guess")):
        assert sidecar_is_served(fleet)
    assert threads == ["doubtful", "doubtful", "known", "known"]


def test_busy_people_hold_up_no_sidecar(fleet, monkeypatch):
    monkeypatch.setattr(LocalOffice, "accounts", jam := Jam())
    fleet.enrolment("web-1")
    with jam.held_by(
        lanes.THREADS["people"], lambda: fleet.ask("GET", "/v1/accounts", fleet.admin)
    ):
        assert sidecar_is_served(fleet)


def test_busy_auditors_hold_up_no_sidecar_revocation_or_chore(fleet, monkeypatch):
    monkeypatch.setattr("exeat.service.routes.proof.verify_archive", jam := Jam())
    with jam.held_by(2, lambda: fleet.ask("GET", "/v1/proof/verify", fleet.admin)):
        assert sidecar_is_served(fleet)
        assert fleet.ask("POST", "/v1/revocations", fleet.admin, {"agent": "data"}).status == 200
        assert asyncio.run_coroutine_threadsafe(asyncio.to_thread(lambda: 1), fleet.loop).result(30)


def test_a_fetch_of_keys_holds_up_nobody_whose_key_is_known(fleet, monkeypatch):
    verify, good = oidc.Verifier(fleet.service.config.service.oidc).verify, fleet.provider.token()
    verify(good)
    monkeypatch.setattr(oidc, "RETRY", -1)
    monkeypatch.setattr(oidc, "REFRESH", -1)
    monkeypatch.setattr(oidc.Verifier, "_fetch", jam := Jam())
    with ThreadPoolExecutor(1) as thread, jam.held_by(1, lambda: verify(good)):
        assert thread.submit(verify, good).result(30).subject == "u-1"
