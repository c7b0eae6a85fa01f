"""The command of the sandbox around QEMU. It boots the machine and stands in for the real command.

It has none of that command's variables, which a parent agent may have chosen: an LD_PRELOAD would
run code outside the machine.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
import tty
from collections import deque
from contextlib import closing
from typing import Any

from exeat.runtimes.namespace import DOOR
from exeat.runtimes.qemu import visits, wire
from exeat.runtimes.qemu.machine import KVM_DESCRIPTOR, PLAN, Machine, MachineError

BOOT_PATIENCE, KVM_PATIENCE = 300, 20  # seconds

_FAILED = 2
_GLANCE = 0.1  # seconds


class Qemu:
    def __init__(self, machine: Machine, *, kvm: bool) -> None:
        self.process = subprocess.Popen(
            machine.arguments(kvm=kvm),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[machine.initramfs, KVM_DESCRIPTOR] if kvm else [machine.initramfs],
            cwd="/",  # it looks for firmware in the working folder first
            env={},
            start_new_session=True,  # out of the way of the command's signals
        )
        self._console: deque[bytes] = deque(maxlen=100)
        self._listening = wire.start(self._listen)

    def accept(self, listener: socket.socket, seconds: float) -> tuple[int, socket.socket]:
        """The guest's next connection, and its channel."""
        deadline = time.monotonic() + seconds
        while not select.select([listener], [], [], _GLANCE)[0]:
            if self.process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise MachineError(f"the virtual machine did not start in {seconds} s")
        connection = wire.accept(listener)
        return wire.read_exactly(connection, 1)[0], connection

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._listening.join()

    def _listen(self) -> None:
        while self.process.stdout and (line := self.process.stdout.readline(200)):
            self._console.append(line.strip())

    def last_words(self) -> str:
        self.close()
        return last_words(list(self._console))


def last_words(console: list[bytes]) -> str:
    """What led up to a panic, and not its stack. The guest wrote it, so it stays plain text."""
    end = next((n + 1 for n, line in enumerate(console) if b"Kernel panic" in line), len(console))
    said = b"; ".join([line for line in console[:end] if line][-3:])
    return "".join(chr(byte) if 32 <= byte < 127 else "?" for byte in said) or "it said nothing"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the command runs, a signal ends the boot
    try:
        code = _run(json.loads(PLAN.read_bytes()))
    except (MachineError, OSError) as error:
        print(f"exeat: {error}", file=sys.stderr, flush=True)
        code = _FAILED
    os._exit(code)


def _run(plan: dict[str, Any]) -> int:
    if plan["kvm"]:
        _fetch_kvm()
    terminal = next((number for number in (0, 1, 2) if os.isatty(number)), None)
    command = plan["command"] | _surroundings(plan["command"]["environment"], terminal)
    listener = socket.create_server(("127.0.0.1", wire.PORT))
    visits.serve(socket.create_server(("127.0.0.1", visits.PORT)), visits.in_monitor)
    if terminal is not None:
        _pass_keys(terminal, signals=True)
    try:
        qemu, control = _boot(Machine(**plan["machine"]), listener, kvm=plan["kvm"])
        with closing(qemu):
            try:
                if terminal is not None:
                    _pass_keys(terminal, signals=False)
                wire.order(control, command, time.time())
                return _attend(qemu, listener, control, plan, command["channels"], terminal)
            except (EOFError, ConnectionError):
                raise MachineError(f"the virtual machine ended: {qemu.last_words()}") from None
    finally:
        if terminal is not None:
            termios.tcsetattr(terminal, termios.TCSANOW, command["modes"])


def _fetch_kvm() -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        launcher.connect(DOOR)
        for device in socket.recv_fds(launcher, 1, 1)[1]:
            os.dup2(device, KVM_DESCRIPTOR)


def _surroundings(variables: dict[str, str], terminal: int | None) -> dict[str, Any]:
    """What the command would have had in this process's place."""
    channels = [wire.TERMINAL if os.isatty(number) else number for number in (0, 1, 2)]
    if os.path.sameopenfile(1, 2):
        channels[2] = channels[1]  # one channel keeps the order of 2>&1
    own = {k: v for k, v in os.environ.items() if k not in ("LD_LIBRARY_PATH", "LC_CTYPE")}
    found = {"channels": channels, "environment": own | variables, "umask": os.umask(0)}
    found |= {"ids": (os.getuid(), os.getgid()), "folder": os.getcwd()}
    if terminal is not None:
        found |= {"modes": termios.tcgetattr(terminal), "size": termios.tcgetwinsize(terminal)}
    return found


def _pass_keys(terminal: int, *, signals: bool) -> None:
    """The guest's terminal does the echoing and editing, so this one must not."""
    modes = termios.tcgetattr(terminal)
    tty.cfmakeraw(modes)
    modes[tty.LFLAG] |= termios.ISIG if signals else 0
    termios.tcsetattr(terminal, termios.TCSANOW, modes)


def _boot(machine: Machine, listener: socket.socket, *, kvm: bool) -> tuple[Qemu, socket.socket]:
    """Only a boot shows that KVM works: under some hypervisors it opens, and then hangs."""
    if kvm:
        qemu = Qemu(machine, kvm=True)
        try:
            return qemu, qemu.accept(listener, KVM_PATIENCE)[1]
        except (EOFError, MachineError):
            why = qemu.last_words()
            os.write(2, f"exeat: KVM did not boot ({why}), so the machine is emulated\r\n".encode())
    qemu = Qemu(machine, kvm=False)
    try:
        return qemu, qemu.accept(listener, BOOT_PATIENCE)[1]
    except EOFError:
        raise MachineError(f"the virtual machine did not start: {qemu.last_words()}") from None


def _attend(
    qemu: Qemu,
    listener: socket.socket,
    control: socket.socket,
    plan: dict[str, Any],
    channels: list[int],
    terminal: int | None,
) -> int:
    signals, wake = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (*plan["to_process"], *plan["to_group"], signal.SIGWINCH):
        signal.signal(number, lambda *_: None)
    outputs = _connect_streams(qemu, listener, set(channels), terminal)
    listener.close()
    while True:
        if signals in select.select([signals, control.fileno()], [], [])[0]:
            for number in os.read(signals, 256):
                if number != signal.SIGWINCH:
                    wire.order(control, "signal", number, number in plan["to_group"])
                elif terminal is not None:
                    wire.order(control, "resize", termios.tcgetwinsize(terminal))
            continue
        event, code = wire.read_exactly(control, 2)
        if event == wire.EXITED:
            for output in outputs:
                output.join()
            return code
        os.kill(os.getpid(), signal.SIGSTOP)  # which is how the launcher learns of Ctrl-Z


def _connect_streams(
    qemu: Qemu, listener: socket.socket, awaited: set[int], terminal: int | None
) -> list[threading.Thread]:
    outputs = []
    while awaited:
        channel, connection = qemu.accept(listener, BOOT_PATIENCE)
        if channel not in awaited:
            raise MachineError("the virtual machine asked for a stream that it does not have")
        awaited.remove(channel)
        number = terminal if channel == wire.TERMINAL and terminal is not None else channel
        if channel in (wire.INPUT, wire.TERMINAL):
            wire.carry_out(number if channel == wire.INPUT else os.dup(number), connection.dup())
        if channel != wire.INPUT:
            outputs.append(wire.carry_in(connection, os.dup(number)))
    return outputs
