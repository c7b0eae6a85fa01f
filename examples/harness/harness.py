"""A coder and a reviewer on one repository: python harness.py https://github.com/acme/app

The agents' loop would be here, outside. Fixed commands stand in for what their models would choose.
"""

import sys
from pathlib import Path

import exeat

CONFIG = Path(__file__).with_name("agents.yaml")
BRANCH = "agent/greeting"


def main(url: str) -> None:
    with exeat.Sandbox(agent="coder", config=CONFIG) as coder:
        write_the_change(coder, url)

        coder.hibernate()  # nothing runs, and nothing is charged, while it waits for a review
        print("coder's sandbox:", coder.info().state)

        # In a fork, the reviewer has the coder's files and none of its rights.
        with coder.fork(agent="reviewer") as reviewer:
            patch = review(reviewer)

        coder.resume()
        print("coder's sandbox:", coder.info().state)
        coder.exec(["git", "am"], cwd="app", input=patch, check=True)
        push(coder, "coder", BRANCH)
        push(coder, "coder", "main")


def write_the_change(box: exeat.Sandbox, url: str) -> None:
    box.exec(["git", "clone", url, "app"], timeout=300, check=True)
    git(box, "config", "user.name", "Agent")
    git(box, "config", "user.email", "agent@example.com")
    git(box, "switch", "--create", BRANCH)
    box.write("app/greeting.txt", "Helo\n")
    git(box, "add", "greeting.txt")
    git(box, "commit", "--message", "Add a greeting")
    push(box, "coder", BRANCH)


def review(box: exeat.Sandbox) -> str:
    """Returns a correction, as a patch."""
    git(box, "fetch")
    print("reviewer reads:", git(box, "diff", "--name-only", f"origin/HEAD...origin/{BRANCH}"))
    box.write("app/greeting.txt", box.read_text("app/greeting.txt").replace("Helo", "Hello"))
    git(box, "commit", "--all", "--message", "Correct the greeting")
    push(box, "reviewer", BRANCH)
    return git(box, "format-patch", "-1", "--stdout")


def push(box: exeat.Sandbox, who: str, branch: str) -> None:
    result = box.exec(["git", "push", "origin", f"HEAD:refs/heads/{branch}"], cwd="app")
    print(f"{who} pushes to {branch}:", "refused" if result.exit_code else "done")
    if result.exit_code:
        print(result.stderr, file=sys.stderr)  # what the model would be shown


def git(box: exeat.Sandbox, *words: str) -> str:
    return box.exec(["git", *words], cwd="app", check=True).stdout.strip()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
