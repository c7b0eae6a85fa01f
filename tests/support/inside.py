"""A shell that stays open in `exeat run`, so that a test can act as the agent step by step.

with Inside(project, "--agent", "lead") as lead:
    assert lead.says("echo hi") == "hi"
"""

import shlex
import subprocess
from textwrap import dedent

from tests.support.serve import Running

_END = "--- ended with "


class Inside(Running):
    def __init__(self, project, *options):
        super().__init__(project, project.command("run", *options, "--", "sh"), subprocess.PIPE)

    def __exit__(self, *_):
        self.process.stdin.close()
        self.stop()

    def do(self, script):
        """The exit code, and both outputs together."""
        seen = len(self.log)
        line = f'sh -ec {shlex.quote(dedent(script))} </dev/null 2>&1; echo "{_END}$?."\n'
        self.process.stdin.write(line.encode())
        self.process.stdin.flush()
        self.wait_for(lambda: _END in (new := self.log[seen:]) and new.endswith(".\n"), script)
        output, _, code = self.log[seen:].rpartition(_END)
        return int(code.rstrip(".\n")), output.strip()

    def says(self, script):
        code, output = self.do(script)
        assert code == 0, output
        return output

    def fails(self, script):
        code, output = self.do(script)
        assert code != 0, output
        return output


def sibling(options, script):
    """The command line that runs `script` beside the sandbox."""
    return f"exeat run {options} -- sh -ec {shlex.quote(dedent(script))}"
