"""Which repositories and permissions a chain could use on GitHub.

The sidecar still judges each request. This makes the token itself worth no more than the chain.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from policies.grants import AllowRule, Grant
from policies.hosts import HostPattern
from policies.patterns import covers

ANY = "*"


class Level(IntEnum):
    none = 0
    read = 1
    write = 2
    admin = 3


# By the segment after /repos/OWNER/NAME. One that is not here may need any permission.
_SECTIONS = {
    **dict.fromkeys(
        ("branches", "compare", "contents", "dispatches", "git", "merges", "readme", "releases"),
        ("contents",),
    ),
    **dict.fromkeys(("tags", "tarball", "zipball"), ("contents",)),
    # A pull request's comments and labels are reached as an issue's.
    **dict.fromkeys(("assignees", "issues", "labels", "milestones"), ("issues", "pull_requests")),
    **dict.fromkeys(("check-runs", "check-suites"), ("checks",)),
    "actions": ("actions",),
    "commits": ("contents", "checks", "statuses"),
    "deployments": ("deployments",),
    "pulls": ("pull_requests",),
    "statuses": ("statuses",),
}
_NEEDS_NO_RIGHT = frozenset({"", "installation", "meta", "octocat", "rate_limit", "user", "zen"})

type _Need = tuple[str, str, Level]  # a pattern over OWNER/NAME, a permission, a level


@dataclass(frozen=True, slots=True)
class Reach:
    """What each link needs. The chain needs only what all of them do."""

    links: tuple[frozenset[_Need], ...]

    @classmethod
    def of(cls, grants: Iterable[Grant], hosts: Sequence[HostPattern], api_host: str) -> "Reach":
        def needs(grant: Grant) -> Iterator[_Need]:
            for rule in grant.allow:
                pattern = rule.pattern
                if any(pattern.matches(h.host) or h.matches(pattern.host) for h in hosts):
                    yield from _needs(rule, is_api=pattern.matches(api_host))

        return cls(tuple(frozenset(needs(grant)) for grant in grants))

    def repositories(self, owner: str) -> list[str] | None:
        """None if every link has a wildcard, so that they can't be listed."""
        links = [{pattern for pattern, _, _ in link} for link in self._toward(owner)]
        named = {name for link in links for name in link if ANY not in name}
        if all(link - named for link in links):
            return None
        return sorted(
            name for name in named if all(any(covers(p, name) for p in link) for link in links)
        )

    def permissions(self, owner: str, ceiling: Mapping[str, str]) -> dict[str, str]:
        def needed(link: list[_Need], name: str) -> Level:
            return max((level for _, its, level in link if its in (name, ANY)), default=Level.none)

        links = self._toward(owner)
        levels = {
            name: min(Level[most], *(needed(link, name) for link in links))
            for name, most in ceiling.items()
        }
        # An empty set would mean "all" to GitHub, and every token can read metadata.
        return {name: level.name for name, level in levels.items() if level} | {"metadata": "read"}

    def _toward(self, owner: str) -> list[list[_Need]]:
        """With the owner taken off each pattern."""
        return [
            [
                (pattern.partition("/")[2], permission, level)
                for pattern, permission, level in link
                if covers(pattern.partition("/")[0], owner.lower())
            ]
            for link in self.links
        ]


def _needs(rule: AllowRule, *, is_api: bool) -> Iterator[_Need]:
    if rule.git:
        for repository in (_repository(each.split("/")) for each in rule.git.repos):
            yield repository, "contents", Level.write if rule.git.push else Level.read
            if rule.git.push:  # GitHub refuses a push that touches a workflow's file without it
                yield repository, "workflows", Level.write
        return
    if rule.methods == () or rule.protocol != "http":
        return
    only_reads = rule.methods is not None and set(rule.methods) <= {"GET", "HEAD", "OPTIONS"}
    if rule.graphql:
        only_reads = "mutation" not in rule.graphql.operations
    for path in ("/**",) if rule.paths is None else rule.paths:
        yield from _path_needs(path, Level.read if only_reads else Level.write, is_api)


def _path_needs(path: str, level: Level, is_api: bool) -> Iterator[_Need]:
    first, *rest = segments = path.removeprefix("/api/v3").removeprefix("/").split("/")
    if first == "repos":
        section = ANY if "**" in rest[:3] else "".join(rest[2:3])
        itself = ("administration",) if level is Level.write else ("metadata",)
        for permission in _SECTIONS.get(section, (ANY,)) if section else itself:
            yield _repository(rest), permission, level
        if section == "pulls":  # GitHub reads the branches to open one, and writes one to merge
            merges = any(part == "**" for part in rest[3:5]) or covers("".join(rest[4:5]), "merge")
            yield _repository(rest), "contents", level if merges else Level.read
    elif not is_api:  # the web site and raw files: /OWNER/NAME/...
        yield _repository(segments), "contents", level
    elif first not in _NEEDS_NO_RIGHT:
        yield _repository(()), ANY, level


def _repository(segments: Sequence[str]) -> str:
    owner, name, *_ = (*(segment.lower() for segment in segments[:2]), ANY, ANY)
    if owner == "**":
        return f"{ANY}/{ANY}"
    return f"{owner}/{ANY if name == '**' else name.removesuffix('.git')}"
