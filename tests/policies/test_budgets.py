import pytest
from pydantic import ValidationError

from policies.budgets import Budget
from policies.grants import Grant
from policies.narrowing import excess


@pytest.mark.parametrize(
    ("key", "written", "kept"),
    [
        ("rate", "10/s", "10/s"),
        ("rate", "600 requests per minute", "600/m"),
        ("rate", "1.5k / Hour", "1500/h"),
        ("rate", "5/10s", "5/10s"),
        ("rate", "7/1h30m", "7/1h30m"),
        ("bandwidth", "5MB/s", "5000000/s"),
        ("bandwidth", "1 KiB per second", "1024/s"),
        ("requests", "5k", 5000),
        ("requests", 0, 0),
        ("bytes_sent", "1MB", 10**6),
    ],
)
def test_spellings_survive_a_link(key, written, kept):
    grant = Grant.model_validate({"budget": {key: written}})
    assert getattr(grant.budget, key) == kept
    assert Grant.model_validate(grant.to_claims()) == grant


@pytest.mark.parametrize(
    ("budget", "complaint"),
    [
        *(({"rate": bad}, "like 10/s") for bad in (10, "10/", "/s", "0/s", "0.5/s", "5MB/s")),
        *(({"bandwidth": bad}, "like 5MB/s") for bad in ("5Mbps", "5MB", "5MB/s/s", "-1/s")),
        *(({"requests": bad}, "like 5000") for bad in (1.5, -1, True, "1,000", "5MB")),
        ({"per": "day"}, "needs a cap"),
    ],
)
def test_a_mistake_is_told_how_to_write_it(budget, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Budget.model_validate(budget)


@pytest.mark.parametrize(
    ("child", "claims"),
    [
        ({"rate": "600/min", "bandwidth": "1MB/s", "requests": 100, "bytes_sent": "5MB"}, []),
        ({"requests": 101}, ["a budget of 101 requests per day"]),
        ({"requests": 101, "per": "month"}, []),
        ({"bytes_sent": "6MB"}, ["a budget of 6 MB sent per day"]),
        ({"rate": "601/min"}, ["a rate of 601 requests/m"]),
        ({"bandwidth": "2MB/s"}, ["a bandwidth of 2 MB/s"]),
    ],
)
def test_each_meter_can_only_narrow(child, claims):
    lead = Grant(budget=Budget(bytes="5MB", requests=100, rate="10/s", bandwidth="1MB/s"))
    assert excess(Grant(budget=Budget(**child)), lead) == claims
