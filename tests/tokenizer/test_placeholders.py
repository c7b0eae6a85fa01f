import re
from contextlib import closing

import pytest

from policies.errors import ExeatError
from tokenizer.config import SecretConfig
from tokenizer.placeholders import Placeholders, invent_placeholders
from tokenizer.store import SecretStore

RANDOM = "Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"


def config(source="env:REAL", env="TOKEN", **keys):
    return SecretConfig(source=source, env=env, hosts="api.test", **keys)


def sandbox(value=RANDOM, **configs):
    return Placeholders(SecretStore(configs, {"REAL": value}))


@pytest.mark.parametrize(
    ("value", "shape", "pattern"),
    [
        (f"ghp_{RANDOM}", None, r"ghp_[A-Za-z0-9]{36}"),
        (f"sk-ant-api03-{RANDOM}_-", None, r"sk-ant-api03-[A-Za-z0-9]{38}"),
        ("0123456789abcdef" * 2, None, r"[0-9a-f]{32}"),
        ("AKIA7Q2W9E4R6T1Y8U3Z", None, r"AKIA[A-Z0-9]{16,}"),
        ("123e4567-e89b-42d3-a456-426614174000", None, r"\w{8}(-\w{4}){3}-\w{12}"),
        (f"private_{RANDOM}", None, r"[A-Za-z0-9]{44}"),
        ("github_pat_123456789", None, r"github_pat_[0-9]{20}"),
        ("hunter2hunter2", None, r"[A-Za-z0-9]{40}"),
        (RANDOM, {"prefix": "acme-", "length": 25, "alphabet": "hex"}, r"acme-[0-9a-f]{20}"),
    ],
)
async def test_a_placeholder_has_the_secrets_shape_and_no_more_of_it(value, shape, pattern):
    one, other = (sandbox(value, a=config(shape=shape)) for _ in range(2))
    assert await one.issue(["a"]) == await other.issue(["a"]) == []

    assert re.fullmatch(pattern, one.of("a"))
    assert len({one.of("a"), other.of("a"), value}) == 3
    assert one.environment() == {"TOKEN": one.of("a")}


async def test_issuing_again_keeps_old_placeholders_and_adds_new_ones():
    placeholders = sandbox(a=config(), b=config(env="OTHER"))
    await placeholders.issue(["a"])
    first = placeholders.of("a")

    await placeholders.issue(["a", "b"])

    assert placeholders.environment() == {"TOKEN": first, "OTHER": placeholders.of("b")}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "no secret named b"),
        ({"b": config()}, "a and b both set TOKEN"),
        ({"b": config("env:MISSING", "OTHER")}, r"not set \[env:MISSING\]"),
        ({"b": config(f"env:ghp_{RANDOM}", "OTHER")}, "looks like a token"),
    ],
)
async def test_a_lasting_fault_issues_nothing(other, message):
    placeholders = sandbox(a=config(), **other)
    with pytest.raises(ExeatError, match=message) as error:
        await placeholders.issue(["a", "b"])
    assert RANDOM not in str(error.value)
    assert placeholders.environment() == {}


async def test_placeholders_that_were_chosen_elsewhere_are_adopted_if_they_are_sound():
    keys = {"source": "env:REAL", "hosts": ["api.test"], "shape": {"prefix": "sk-"}}
    configs = {name: SecretConfig.model_validate(keys | {"env": name}) for name in "AB"}
    given = invent_placeholders(configs)
    with closing(SecretStore(configs, {"REAL": "a-real-value-0123456789"})) as store:
        for bad in ({"A": "short"}, {"A": "with a space in it"}, {"A": given["B"] + "x"}):
            with pytest.raises(ExeatError, match="the placeholder given for"):
                await Placeholders(store).issue("AB", given | bad)
        await (placeholders := Placeholders(store)).issue("A", given)
        assert placeholders.environment() == {"A": given["A"]}
    assert given["A"].startswith("sk-")
