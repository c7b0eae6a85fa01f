import time
from datetime import UTC, date, datetime, timedelta

import pytest

from exeat.auditing.times import in_utc, span
from policies.errors import ExeatError

NOW = datetime(2026, 3, 4, 12, tzinfo=UTC).timestamp()  # a Wednesday


@pytest.mark.parametrize(
    ("expected", "forms"),
    [
        ("2026-02-25 12:00", ["7d", "1 week ago", "a week ago", "last week", "Last 7 days", "-7d"]),
        ("2026-03-04 10:30", ["1h30m", "10:30", "today 10:30am", timedelta(minutes=90)]),
        ("2026-03-04 12:00", ["now", "12pm", "noon", "@1772625600", "1772625600", NOW]),
        ("2026-03-04 00:00", ["today", "wed", "12am", "midnight"]),
        ("2026-03-02 00:00", ["this week"]),
        ("2026-03-01 00:00", ["this month"]),
        ("2026-02-01 00:00", ["last month"]),
        ("2026-03-03 21:00", ["yesterday 9pm", "Tuesday at 21:00"]),
        ("2026-02-25 00:00", ["last wednesday"]),
        ("2026-03-01 00:00", ["2026-03-01", "2026/3/1", "1 March", "Mar 1st, 2026", "01-Mar-2026"]),
        ("2026-03-01 00:00", ["2026-03", "march", "March 2026", "sunday", date(2026, 3, 1)]),
        ("2025-12-24 00:00", ["24 dec"]),
        ("2026-03-01 14:30", ["2026-03-01 14:30", "2026-03-01T14:30:00Z", "1 march 2:30 PM utc"]),
        ("2026-03-01 14:30", ["2026-03-01 15:30 +01:00", "2026-03-01 15:30 Europe/Paris"]),
        ("2026-03-01 14:30", [datetime(2026, 3, 1, 14, 30), "1 March 9:30 America/New_York"]),
    ],
)
def test_times_as_people_type_them(expected, forms):
    assert {in_utc(span(form, None, NOW)[0]) for form in forms} == {f"{expected}:00 UTC"}


def test_until_takes_in_a_whole_day_or_month():
    ends = [in_utc(span(None, each, NOW)[1])[:16] for each in ("2026-02-28", "jan", "1 mar 9:00")]
    assert ends == ["2026-03-01 00:00", "2026-02-01 00:00", "2026-03-01 09:00"]


def test_the_machines_zone_counts_only_when_it_is_asked_for(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        plain, local = (span(each, None, NOW)[0] for each in ("today", "today local"))
    time.tzset()
    assert plain - local == 9 * 3600


@pytest.mark.parametrize(
    "text",
    [
        "",
        "7",
        "soon",
        "01/03/2026",
        "2026-02-30",
        "2026-03-00",
        "25:00",
        "13pm",
        "9999-12-31",
        "ma",
    ],
)
def test_what_is_not_a_time_is_refused(text):
    with pytest.raises(ExeatError, match="is not a time"):
        span(text, None, NOW)


def test_other_mistakes_are_named():
    with pytest.raises(ExeatError, match="no time zone 'Mars/Olympus'"):
        span("9:00 Mars/Olympus", None, NOW)
    with pytest.raises(ExeatError, match="swap"):
        span("1d", "7d", NOW)
