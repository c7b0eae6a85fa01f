"""A project whose journal is filled without a network, by the gate's own judging and records.

log = Log(tmp_path, monkeypatch, capfd, CONFIG)
log.send("lead", "GET https://api.test/user", secrets=["github"])
assert log.exeat("policy replay").code == 0
"""

import asyncio
import json
import subprocess
import time
from textwrap import dedent
from types import SimpleNamespace

from broker.interface import Context
from broker.minting import extend, mint_held
from exeat.cli import main
from exeat.config import load
from policies.grants import Grant
from policies.policy import Policy
from policies.questions import Call, Intent, RefUpdate
from sidecar.gate import git, reasons
from sidecar.gate.judging import detail_of
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import parse_request
from sidecar.subject import subject_of
from tests.support.brokers import open_broker
from tests.support.programs import program


class Log:
    def __init__(self, folder, monkeypatch, capfd, config):
        self.folder, self.home, self._capfd = folder / "app", folder / "state", capfd
        self.folder.mkdir()
        self.file = self.folder / "exeat.yaml"
        self.file.write_bytes(dedent(config).lstrip().encode())
        monkeypatch.chdir(self.folder)
        monkeypatch.setenv("EXEAT_HOME", str(self.home))

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def send(self, agent, *lines, task=None, delegate=None, at=None, **how):
        """`delegate` is the grant of a sub-agent, `sub`, which then does the sending."""
        config, now = load(self.file), at or time.time()
        held = mint_held(self.home, config.project, config.agents, agent, task, now)
        if delegate is not None:
            held = extend(held, "sub", Grant.model_validate(delegate), None, now + 1)
        policy = Policy.load(config.policy, self.home / "cache")
        judge = policy.judge(subject_of(held.chain))

        async def record():
            async with open_broker(self.home, clock=lambda: now) as broker:
                context = Context(held.chain, "box", "launcher", policy.revision, "namespace")
                for line in lines:
                    await _record(broker.recorder(context), judge, line, now, **how)

        asyncio.run(record())

    def exeat(self, words):
        self._capfd.readouterr()
        code = main(words.split())
        out, err = self._capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    def changes(self, options=""):
        done = self.exeat(f"policy replay --format jsonl {options}")
        rows = [json.loads(line) for line in done.out.splitlines()]
        assert done.code == bool(rows), done.err
        keys = ("agent", "was", "now", "request", "count")
        return [tuple(row[key] for key in keys) for row in rows]

    def learn(self, options=""):
        """Applies the diff."""
        done = self.exeat(f"policy learn {options}")
        assert done.code == 0, done.err
        if done.out:
            subprocess.run([program("git"), "apply"], input=done.out.encode(), check=True)
        return done

    def allows(self, agent, line):
        done = self.exeat(f"check --agent {agent} {line}")
        assert done.code in (0, 1), done.err
        return done.code == 0


async def _record(
    recorder, judge, line, now, *, secrets=(), foreign=False, headers=(), push=(), calls=(), **end
):
    """`end` may hold the `code` of a refusal after the policy's yes, and the outcome's members."""
    method, url = line.split()
    request = parse_request(RequestHead(method.encode(), url.encode(), list(headers)), 2**16)
    request.git = git.recognise(request)
    if push:
        request.git = request.git._replace(updates=tuple(RefUpdate(*each) for each in push))
    if calls:
        request.intent = Intent((calls[0][0],), tuple(Call(*each) for each in calls))
    question = request.question(tuple(secrets), foreign)
    decision = await judge.decide(question, now=now)
    code = end.pop("code", None)
    if not decision.allow:
        code = reasons.policy_refusal(judge.subject, question, decision).code
    decision_id = recorder.decision(
        code=code,
        protocol=request.protocol,
        method=method,
        host=question.host,
        port=question.port,
        path=request.path,
        detail=detail_of(question, decision) | {"placeholders": secrets},
    )
    if not code:
        ending = {"code": end.get("failure"), "address": end.get("address", "")}
        refused = end.get("refused", False)
        recorder.outcome(
            decision_id, status=200, bytes_sent=0, bytes_received=0, refused=refused, **ending
        )
