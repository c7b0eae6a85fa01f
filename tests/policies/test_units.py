import pytest

from policies.units import format_duration, format_size, parse_duration, parse_size


def test_sizes_as_people_write_them():
    written = (0, 12, "12 bytes", "50 mb", " 50MB ", "50M", "1.5GiB", "1ki")
    sizes = (0, 12, 12, 50 * 10**6, 50 * 10**6, 50 * 10**6, 3 * 2**29, 1024)
    assert tuple(map(parse_size, written)) == sizes


@pytest.mark.parametrize(
    "value", ["", "MB", "-1", "1,5GB", "1e9", "5 Mbit", "\u0665MB", "9999PB", True, None, [1]]
)
def test_what_is_not_a_size(value):
    with pytest.raises(ValueError, match="size"):
        parse_size(value)


def test_durations_as_people_write_them():
    written = (90, "90", "8H", "90 minutes", "1h30m", "1h 30m", "1.5h", "2 weeks")
    assert tuple(map(parse_duration, written)) == (90, 90, 28800, 5400, 5400, 5400, 5400, 1209600)


@pytest.mark.parametrize(
    "value", ["", 0, "-5s", "1h30", "500ms", "0.5s", "1 month", "h", "3651d", "\u00b2", True, None]
)
def test_what_is_not_a_duration(value):
    with pytest.raises(ValueError, match=r"not a duration|between a second and ten years"):
        parse_duration(value)


def test_what_is_printed_can_be_read_back():
    sizes, durations = (0, 999, 1500, 50 * 10**6), (1, 5400, 90061)
    assert list(map(format_size, sizes)) == ["0 B", "999 B", "1.5 kB", "50 MB"]
    assert list(map(format_duration, durations)) == ["1s", "1h30m", "1d1h1m1s"]
    assert tuple(parse_size(format_size(size)) for size in sizes) == sizes
    assert tuple(parse_duration(format_duration(each)) for each in durations) == durations
