import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import exeat
from exeat.cli import COMMANDS, main, parser_for
from exeat.config import load
from exeat.home import state_home
from tests.support.programs import ROOT

MANUAL = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "state"))


def test_the_overview_lists_every_command(capsys):
    assert main([]) == 0
    out = capsys.readouterr().out
    assert all(f"\n  {name} " in out for name in COMMANDS)


@pytest.mark.parametrize("words", [["token", "--help"], ["help", "token"]])
def test_a_groups_help_lists_its_commands(capsys, words):
    assert main(words) == 0
    listed = re.findall(r"^  (\w+ \w+)", capsys.readouterr().out, re.M)
    assert listed == ["token new", "token list", "token revoke"]


def test_what_stays_on_this_machine_says_so_when_a_broker_is_named(monkeypatch, capsys):
    monkeypatch.setenv("EXEAT_BROKER", "https://broker.test")
    assert main(["console", "--port", "-1"]) == 2
    assert "fix: open https://broker.test" in capsys.readouterr().err
    assert main(["run", "--allow", "a.test", "--runtime", "absent", "--", "true"]) == 2
    assert "--allow joins no broker" in capsys.readouterr().err


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"exeat {exeat.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    text = re.sub(r"\$\(.*?\)", "output", parser_for(name).epilog)
    examples = re.findall(r"(?<!\S)exeat (\w[^|>&;\n]*)", text)
    modules = set()
    for words in map(shlex.split, examples):
        length = 2 if " ".join(words[:2]) in COMMANDS else 1
        command = " ".join(words[:length])
        parser_for(command).parse_args(words[length:])
        modules.add(COMMANDS[command].module)
    assert COMMANDS[name].module in modules


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_has_every_option(name):
    heading = name.replace("approvals list", "approvals")
    section = re.split(r"\n##+ ", re.split(rf"\n##+ (?:exeat )?{heading}\n", MANUAL)[1])[0]
    options = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", parser_for(name).format_help(), re.M))
    common = {"--help", "--config", "--broker", "--broker-ca", "--manager", "--manager-ca"}
    assert {option for option in options if option not in section} <= common


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["audti"], "did you mean audit?"),
        (["sandbox", "ls"], "has no command 'ls'\n  fix: did you mean list?"),
        (["token"], "needs a second word\n  fix: use new, list, revoke"),
        (["-c", "x.yaml", "audit"], "options follow the command"),
        (["check", "GET", "https://a.test"], "fix: write one with `exeat init`"),
        (["budget", "-c", "\x1b[2J"], "no configuration at \\x1b[2J"),
        (["init", "-c", f"{os.devnull}/exeat.yaml"], f"{os.devnull}: "),
    ],
)
def test_an_error_is_a_cause_and_a_fix(capsys, words, message):
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


def test_ctrl_c_is_quiet(monkeypatch, capsys):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr("exeat.cli.audit.run", interrupted)
    assert main(["audit"]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "exeat"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_nothing_heavy_is_imported_before_it_is_needed():
    def imported(code):
        code += "; import sys; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not {"pydantic", "yaml", "asyncio"} & imported("import exeat.cli")
    assert not {"mitmproxy", "hvac", "requests"} & imported("import exeat.session")


def test_init_writes_a_file_that_works_and_never_overwrites(capsys):
    assert main(["init"]) == 0
    first_step = capsys.readouterr().out.splitlines()[2].split()[1:]
    assert main(first_step) == 0
    assert load().warnings == ()

    Path("exeat.yaml").write_text("mine")
    assert main(["init"]) == 2
    assert Path("exeat.yaml").read_text() == "mine"


def test_the_starters_comments_work_when_uncommented():
    main(["init"])
    setting = r"^( *)# (?= *(- )?[a-z_]+:( |$))"
    Path("exeat.yaml").write_text(
        re.sub(setting, r"\1", Path("exeat.yaml").read_text(), flags=re.M)
    )
    config = load()
    assert config.agents["reviewer"].secrets == ("github",)
    assert config.agents["lead"].allow[1].git.push
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"EXEAT_HOME": "/a", "XDG_STATE_HOME": "/b"}, "/a"),
        ({"EXEAT_HOME": "", "XDG_STATE_HOME": "/b"}, "/b/exeat"),
        ({"XDG_STATE_HOME": "relative", "HOME": "/c"}, "/c/.local/state/exeat"),
    ],
)
def test_the_state_folder(monkeypatch, environ, expected):
    monkeypatch.setattr(os, "environ", environ)
    assert state_home() == Path(expected)


def test_the_manuals_examples_are_true(capsys):
    main(["init"])
    capsys.readouterr()
    page = (ROOT / "docs/commands.md").read_text()
    command, shown = re.search(r"```console\n\$ exeat (.*?)\n(.*?)```", page, re.S).groups()
    assert main(command.split()) == 1
    assert capsys.readouterr().out == shown

    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.startswith("not_allowed no rule of lead allows POST")
