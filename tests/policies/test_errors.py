import re

from policies.errors import Code
from tests.support.programs import ROOT


def test_the_docs_list_every_code_with_its_status():
    text = (ROOT / "docs/refusals.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \| (\d+) \|", text, re.MULTILINE)
    assert sorted(documented) == sorted((code.value, str(code.status)) for code in Code)
