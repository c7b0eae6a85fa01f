import subprocess

import pytest

from exeat.config import load
from exeat.toolkit.patching import Edit, patched, unified_diff
from policies.errors import ExeatError
from tests.support.programs import program

NEW = {"host": "new.test", "http2": True, "paths": [f"/{word * 30}/*" for word in "abcd"]}
AGENTS = {
    "block": "  a:\n    allow:  # kept\n      - old.test\n    # also kept\n    ttl: 1h\n",
    "indentless": "  a:\n    allow:  # kept\n    - host: old.test\n      methods:\n      - GET\n",
    "flow list": "  a:\n    allow: [old.test]  # kept\n",
    "flow lines": "  a:\n    allow: [\n      old.test,\n    ]  # kept\n",
    "one host": "  a:\n    allow: old.test  # kept\n",
    "one mapping": "  a:\n    allow:  # kept\n      host: old.test\n",
    "flow agent": "  a: {ttl: 1h, allow: old.test}  # kept\n",
    "alias": "  b: {allow: &x [old.test]}\n  a:\n    allow: *x  # kept\n",
    "merge": "  b: &x {allow: [old.test]}\n  a:\n    <<: *x  # kept\n",
    "blank": "  a:\n    allow:  # kept\n    ttl: 1h\n",
    "empty": "  a:\n    allow: []  # kept",
    "absent": "  a:\n    ttl: 1h  # kept",
    "bare": "  a: {}  # kept\n",
}


@pytest.mark.parametrize("shape", AGENTS)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("mark", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_the_diff_applies_to_any_way_of_writing_rules(tmp_path, shape, replace, mark, ending):
    text = f"{mark}version: 1  # café\nagents:\n{AGENTS[shape]}".replace("\n", ending)
    file = tmp_path / "my exeat.yaml"
    file.write_bytes(old := text.encode())
    new = patched(old, {"a": Edit([NEW], replace)})
    tool = [program("git"), "apply"] if replace else [program("patch"), "-p1", "--binary"]
    diff = unified_diff(old, new, file.name.encode())
    subprocess.run(tool, input=diff, cwd=tmp_path, check=True, capture_output=True)

    assert file.read_bytes() == new
    assert new.count(b"kept") == old.count(b"kept")
    assert new.count(ending.encode()) == new.count(b"\n")
    stays = ["old.test"] * ("old.test" in text and not replace)
    assert [rule.host for rule in load(file).agents["a"].allow] == [*stays, "new.test"]


@pytest.mark.parametrize(
    "agents", ["  a: {allow: &x [old.test]}\n  b: {allow: *x}", "  a: &x {allow: []}\n  b: *x"]
)
def test_rules_that_another_agent_shares_are_not_widened(agents):
    with pytest.raises(ExeatError, match=r"add by hand: .*new\.test"):
        patched(f"version: 1\nagents:\n{agents}\n".encode(), {"a": Edit([NEW], False)})
