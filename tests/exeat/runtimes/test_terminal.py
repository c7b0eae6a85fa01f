import fcntl
import os
import re
import select
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.programs import program, wait_until


class Terminal:
    """A user at an interactive shell on the host."""

    def __init__(self, box):
        self.box, self.unread = box, ""
        self.master, self.device = os.openpty()
        termios.tcsetwinsize(self.master, (31, 101))
        self.shell = subprocess.Popen(
            [program("bash"), "--norc", "--noediting", "-i"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
            cwd=box.work,
            env={"PATH": os.defpath, "PS1": "host> ", "HISTFILE": ""},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.expect("host> ")

    def launch(self, command, redirection="", **job):
        script = self.box.top / "launch"
        script.write_text(f"exec {shlex.join(self.box.argv(command, **job))}")
        self.type(f"sh {script} {redirection}\n")

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern, self.unread, re.S)):
            assert select.select([self.master], [], [], 20)[0], f"{pattern} in {self.unread!r}"
            self.unread += os.read(self.master, 4096).decode()
        seen, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return seen

    def is_raw(self):
        return not termios.tcgetattr(self.device)[3] & termios.ICANON


@pytest.fixture
def terminal(own_box):
    terminal = Terminal(own_box)
    yield terminal
    os.close(terminal.master)
    os.close(terminal.device)
    terminal.shell.kill()
    terminal.shell.wait()


def test_an_interactive_shell_has_size_interrupt_and_job_control(terminal):
    terminal.launch(["env", "PS1=box> ", "bash", "--norc", "--noediting"])
    assert "job control" not in terminal.expect("box> ")
    terminal.type("tty; stty size\n")
    terminal.expect(r"/dev/pts/0\r\n31 101\r\n")
    termios.tcsetwinsize(terminal.master, (40, 120))
    terminal.type("until stty size | grep 120; do sleep 0.05; done\n")
    terminal.expect("40 120")
    terminal.type("sh -c 'echo $((6*7)); exec sleep 99'\n")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("Stopped.*box> ")
    terminal.type("kill -9 %1; sh -c 'echo $((7*7)); exec sleep 99'\n")
    terminal.expect("49")
    terminal.type("\x03")
    terminal.expect("box> ")
    terminal.type("exit 5\n")
    terminal.expect("host> ")
    assert not terminal.is_raw()
    terminal.type("echo code $?\n")
    terminal.expect("code 5")


def test_suspending_the_command_suspends_the_launcher(terminal):
    terminal.launch("echo up; read line; echo got $line; exec sleep 99")
    terminal.expect("up")
    terminal.type("\x1a")
    terminal.expect("Stopped.*host> ")
    terminal.type("fg\n")
    wait_until(terminal.is_raw, "the launcher to take the terminal again")
    terminal.type("it\n")
    terminal.expect("got it")
    terminal.type("\x03")
    terminal.expect("host> ")
    terminal.type("echo code $?\n")
    terminal.expect("code 130")


def test_a_command_cannot_suspend_the_launcher_that_keeps_its_ttl_and_budget(terminal):
    terminal.launch("echo up; read line; kill -STOP $$; echo went on")
    terminal.expect("up")
    terminal.type("\n")
    seen = terminal.expect("host> ")
    assert "went on" in seen
    assert "Stopped" not in seen


def test_a_background_job_leaves_the_terminal_alone(terminal):
    terminal.launch("echo $((6*7))", "& wait $!; echo code $?")
    terminal.expect(r"42\r*\n.*code 0")


@pytest.mark.parametrize(
    ("redirection", "terminals"),
    [
        ("", [0, 1, 2]),
        ("| cat", [0, 2]),
        ("< /dev/null", [1, 2]),
        ("< /dev/null 2>&1 | cat", []),
    ],
)
def test_the_command_never_holds_the_users_terminal(terminal, redirection, terminals):
    users = os.fstat(terminal.device)
    source = f"""if True:
        import os
        held = [0, 1, 2]
        try:
            held.append(os.open("/dev/tty", os.O_RDONLY))
        except OSError:
            pass
        same = [n for n in held if os.fstat(n).st_dev == {users.st_dev}]
        print("seen", [n for n in (0, 1, 2) if os.isatty(n)], same, len(held))
    """
    programs = [Path(sys.executable).parent]
    terminal.launch([sys.executable, "-c", source], redirection, search_path=programs)
    expected = f"seen {terminals} [] {4 if terminals else 3}\r\n"
    assert expected in terminal.expect("seen.*host> ")


def test_interrupt_works_when_the_input_is_a_file(terminal):
    terminal.launch("trap 'echo caught; exit 9' INT; sh -c 'echo up; exec sleep 99'", "</dev/null")
    terminal.expect("up")
    terminal.type("\x03")
    terminal.expect("caught.*host> ")
