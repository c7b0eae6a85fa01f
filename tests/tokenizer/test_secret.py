import copy
import pickle

import pytest

from policies.errors import Refusal
from tokenizer.secret import MAX_SECRET, Secret


def test_a_secret_shows_its_value_only_when_asked():
    secret = Secret("github", b"hunter2hunter2", "env:REAL", "1")
    assert f"{secret} {[secret]}" == "<Secret github: redacted> [<Secret github: redacted>]"
    assert secret.reveal() == b"hunter2hunter2"


@pytest.mark.parametrize(
    "leak", [pickle.dumps, lambda s: pickle.dumps(s, 0), copy.copy, copy.deepcopy, vars]
)
def test_a_secret_cannot_be_serialised(leak):
    with pytest.raises(TypeError):
        leak(Secret("github", b"hunter2hunter2"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "empty"),
        (b"hunter2", "too short to scrub"),
        (b"hunter2" * MAX_SECRET, "longer than"),
        (b"hunter2\r\nX-Admin: 1", "line break"),
        ("hunter2hunter2".encode("utf-16"), "control character"),
        (b"hunter2hunter2 ", "ends with a space"),
        (b"hunter2hunter2\xff", "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_cannot_be_carried_or_scrubbed_is_refused(value, message):
    with pytest.raises(Refusal, match=message) as refusal:
        Secret("github", value)
    assert "hunter2" not in str(refusal.value)
