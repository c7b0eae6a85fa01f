"""`kill -9` under load. Each crash checks the journal, the ledger and the sandbox: see `Soak`."""

import pytest

from broker.accounts import list_accounts
from tests.soak import TASK_BUDGET, UPLOAD, Soak

pytestmark = pytest.mark.slow


@pytest.fixture
def soak(tmp_path):
    with Soak(tmp_path, seed=1) as soak:
        yield soak


def test_a_killed_launcher_takes_its_sandbox_and_loses_no_record(soak):
    soak.crash_run(after=20)
    soak.crash_run("mitmproxy", after=20)
    assert len(soak.seen) >= 20
    assert {row.outcome for row in soak.project.rows(decision="allow")} <= {
        "complete",
        "failed",
        "unknown",
    }


def test_crashes_never_stretch_a_budget(soak):
    soak.crash_serve(after=20)
    soak.crash_serve(after=TASK_BUDGET // UPLOAD)  # more than is left, so it runs out
    assert soak.budgets_spent == 1
    assert 0 < soak.received["lead/t0"] <= TASK_BUDGET
    assert not any(account.bytes_reserved for account in list_accounts(soak.project.home))
