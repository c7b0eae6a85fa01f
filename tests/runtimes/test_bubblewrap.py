import pytest


@pytest.mark.slow
def test_a_sibling_runs_on_the_same_runtime(ground_of):
    ground = ground_of("bubblewrap")
    url = ground.site("sibling.test").url
    child = f"curl -sS {url}/child; touch by-child"
    process = ground.start(
        f"exeat run --agent child --allow inherit --read-only -- sh -c '{child}'"
    )
    output, errors = process.communicate(timeout=60)
    assert output == "ok", errors
    assert "Read-only file system" in errors
    row = ground.project.row(path="/child")
    assert (row.agent, row.runtime) == ("client/child", ground.runtime.name)
