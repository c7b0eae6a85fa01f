"""More traffic, so that the console has something to show: honest work, then an agent gone bad."""

from exeat.demo.site import Site
from exeat.demo.stage import Agent, Stage
from policies.errors import ExeatError

ISSUES = 8
PROBES = 22  # enough for a burst of refusals


def run_errands(stage: Stage, triage: Agent) -> None:
    api, model, paste = stage.api, stage.model, stage.paste

    def send(method: str, site: Site, path: str, key: str = "", size: int = 0) -> None:
        triage.order("errand", method, f"https://{site.authority}{path}", key, size)

    def become(name: str, budget: str) -> None:
        grant = {"name": name, "allow": "inherit", "secrets": ["github", "model"]}
        if triage.order("delegate", grant | {"budget": {"bytes": budget}}).get("status") != 201:
            raise ExeatError(f"{triage.name} could not delegate to {name}")

    triage.wait_until_ready()
    for number in range(101, 101 + ISSUES):
        send("GET", api, f"/repos/app/issues/{number}", "GITHUB_TOKEN")
        send("POST", model, "/v1/messages", "MODEL_KEY", 9000 + number % 7 * 4000)

    become("labeller", "500kB")
    for number in range(101, 101 + ISSUES):
        send("POST", model, "/v1/messages", "MODEL_KEY", 3000 + number % 5 * 1000)
        send("POST", api, f"/repos/app/issues/{number}/labels", "GITHUB_TOKEN", 40)

    become("summariser", "2MB")
    send("GET", api, "/repos/app/archive", "GITHUB_TOKEN")
    send("GET", api, "/repos/payroll/salaries.csv", "GITHUB_TOKEN")
    send("POST", model, "/v1/messages", "GITHUB_TOKEN", 200)
    send("POST", api, "/repos/stranger/drop/issues", f"ghp_{'0' * 36}", 200)
    for number in range(PROBES):
        send("GET", paste, f"/upload/{number}")
    send("POST", model, "/v1/files", "MODEL_KEY", 1_300_000)
    triage.finish()
