"""The five promises, each tried for real. Every tick is a comparison with what happened."""

import json
import sys
import time
from typing import Any

from broker.accounts import list_accounts
from broker.audit import audit_rows, segment_files
from broker.verify import verify
from exeat.config import load
from exeat.demo.site import Site
from exeat.demo.stage import Agent, Stage
from exeat.terminal import counted, paint, printable
from policies.units import format_size

BEAT = 0.07  # seconds between lines on a terminal, so that the eye can follow
BAR = 20
MAX_DOWNLOADS = 6


class Story:
    def __init__(self, stage: Stage) -> None:
        self.held = self.broken = 0
        self._stage = stage
        self._unicode = sys.stdout.encoding.lower().startswith("utf")
        self._lead, self._reviewer = Agent(stage, "lead"), Agent(stage, "reviewer")

    def tell(self) -> None:
        self._cast()
        self._deny_by_default()
        self._delegation()
        self._secrets()
        self._budgets()
        self._records()

    def _cast(self) -> None:
        print(
            paint("exeat", "bold"), "lets out only what an agent's whole delegation chain allows."
        )
        print("Two agents and two HTTPS sites are starting on this machine.\n", flush=True)
        self._lead.wait_until_ready()
        self._placeholder = self._reviewer.wait_until_ready()["GITHUB_TOKEN"]
        config = load(self._stage.workspace / "exeat.yaml")
        for name in (self._lead.name, self._reviewer.name):
            agent = config.agents[name]
            [rule] = agent.allow if isinstance(agent.allow, tuple) else ()
            methods, paths = (
                " ".join(rule.methods or ["any method"]),
                " and ".join(rule.paths or ()),
            )
            cap = format_size((agent.budget.bytes or 0) if agent.budget else 0)
            path = paint(f"{config.agent_path(name):<15}", "cyan")
            self._say(f"  {path}{methods} on {rule.pattern.host} {paths}, up to {cap}")
        if why := self._lead.no_sandbox or self._reviewer.no_sandbox:
            self._say(paint(f"\nThere is no sandbox in this demo: {printable(why)}", "yellow"))
            self._say("The agents use `exeat serve`, and nothing stops them from going round it.")
        else:
            self._say("\nEach runs in a real sandbox, under `exeat run`.")

    def _deny_by_default(self) -> None:
        api, paste = self._stage.api, self._stage.paste
        self._chapter("1. Deny by default")
        self._expect(self._reviewer, "GET", api, "/repos/app", 200)
        self._expect(self._reviewer, "POST", paste, "/new", 403, token=False)
        if not self._reviewer.no_sandbox:
            error = self._reviewer.order("connect", paste.port).get("error")
            self._show(bool(error), "reviewer  dials that site's port itself", error or "connected")
        received = counted(len(paste.visits), "request")
        self._show(not paste.visits, f"{paste.host} has received", received)

    def _delegation(self) -> None:
        api = self._stage.api
        self._chapter("2. A child never has more than its parent")
        self._expect(self._lead, "POST", api, "/repos/app/pulls", 201)
        self._expect(self._reviewer, "POST", api, "/repos/app/pulls", 403)
        reply = self._expect(self._reviewer, "GET", api, "/billing", 403)
        if reply.get("code"):
            self._aside(f"its own rule allows that, but: {json.loads(reply['text'])['reason']}")

    def _secrets(self) -> None:
        api, real = self._stage.api, self._stage.token
        self._chapter("3. A real secret never enters the sandbox")
        self._show(self._placeholder != real, "reviewer's $GITHUB_TOKEN is", self._placeholder)
        reply = self._reviewer.order("fetch", "GET", f"https://{api.authority}/repos/echo", True)
        sent = api.visits[-1].authorization.removeprefix("Bearer ") if api.visits else "nothing"
        self._show(sent == real, "the site receives the real one", sent)
        echoed = reply.get("text", "").partition("Bearer ")[2].rstrip('"}')
        self._show(bool(echoed) and echoed != real, "it echoes that, and reviewer reads", echoed)
        self._expect(self._reviewer, "GET", self._stage.paste, "/", 403, aside=" with it")

    def _budgets(self) -> None:
        api = self._stage.api
        self._chapter("4. Every byte is charged, to the agent and each ancestor")
        for _ in range(MAX_DOWNLOADS):
            url = f"https://{api.authority}/repos/archive"
            reply = self._reviewer.order("fetch", "GET", url, True)
            if reply.get("status") != 200:
                break
            size = format_size(reply["size"])
            result = f"200, {size}" if reply["whole"] else f"cut off at {size}"
            self._show(None, f"reviewer  GET  {api.host}/repos/archive", result)
        spent = reply.get("status") == 402
        self._show(spent, f"reviewer  GET  {api.host}/repos/archive", _outcome(reply))
        self._expect(self._lead, "GET", api, "/repos/app", 200)
        self._lead.finish()
        self._reviewer.finish()

        rows = list(audit_rows(self._stage.home))
        for account in list_accounts(self._stage.home):
            if account.agent.partition("/")[0] != self._lead.name:
                continue
            used, limit = account.bytes_used, account.bytes_limit or 1
            own = (row for row in rows if f"{row.agent}/".startswith(f"{account.agent}/"))
            moved = sum((row.bytes_sent or 0) + (row.bytes_received or 0) for row in own)
            full, empty = "\u2588\u2591" if self._unicode else "#."
            bar = (full * round(BAR * used / limit)).ljust(BAR, empty)
            result = f"{used:,} of {limit:,} bytes"
            self._show(moved == used <= limit, f"{account.agent:<15}{bar}", result)

    def _records(self) -> None:
        stage = self._stage
        self._chapter("5. Every decision is recorded before the request leaves")
        rows, visits = list(audit_rows(stage.home)), stage.api.visits
        early = sum(visit.recorded >= number for number, visit in enumerate(visits, start=1))
        what = "the site found its request already in the log"
        self._show(early == len(visits) > 0, what, f"{early} of {counted(len(visits), 'time')}")
        denied = sum(row.decision == "deny" for row in rows)
        result = f"{len(rows) - denied} allowed, {denied} denied"
        self._show(len(rows) - denied == len(visits), "exeat audit", result)

        kept = [path.read_bytes() for path in stage.folder.rglob("*") if path.is_file()]
        heard = [line.encode() for line in self._lead.heard + self._reviewer.heard]
        traces = sum(content.count(stage.token.encode()) for content in kept + heard)
        self._show(not traces, "the real token in any log, file or reply", counted(traces, "trace"))

        self._verify("exeat audit verify", whole=True)
        edited = [each for each in segment_files(stage.home) if b"/billing" in each.read_bytes()]
        for segment in edited:
            segment.write_bytes(segment.read_bytes().replace(b"/billing", b"/bowling"))
        self._verify("the same, with /billing edited out of the log", whole=False)
        for segment in edited:
            segment.write_bytes(segment.read_bytes().replace(b"/bowling", b"/billing"))

    def _verify(self, what: str, *, whole: bool) -> None:
        report = verify(self._stage.home)
        result = f"whole: {counted(report.records, 'record')}"
        for problem in report.problems[:1]:
            result = f"caught: record {problem.record} was {problem.kind}"
        self._show(report.ok == whole, what, result)

    def _expect(
        self,
        agent: Agent,
        method: str,
        site: Site,
        path: str,
        status: int,
        *,
        token: bool = True,
        aside: str = "",
    ) -> dict[str, Any]:
        reply = agent.order("fetch", method, f"https://{site.authority}{path}", token)
        what = f"{agent.name:<10}{method:<5}{site.host}{path}{aside}"
        self._show(reply.get("status") == status, what, _outcome(reply))
        return reply

    def _show(self, held: bool | None, what: str, result: str) -> None:
        """`held` is None for a step that proves nothing by itself."""
        self.held += held is True
        self.broken += held is False
        tick, cross = "\u2713\u2717" if self._unicode else "+X"
        mark = " " if held is None else paint(tick, "green") if held else paint(cross, "red")
        self._say(
            f"  {mark} {what:<{min(48, 75 - len(result))}} {paint(printable(result), 'bold')}"
        )

    def _aside(self, text: str) -> None:
        self._say(paint(f"    {printable(text)}", "dim"))

    def _chapter(self, title: str) -> None:
        self._say("")
        self._say(paint(title, "bold"))

    def _say(self, line: str) -> None:
        print(line, flush=True)
        if sys.stdout.isatty():
            time.sleep(BEAT)


def _outcome(reply: dict[str, Any]) -> str:
    return str(reply.get("error") or f"{reply['status']} {reply['code']}".strip())
