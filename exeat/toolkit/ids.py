"""Which parts of a path are ids that the next run will change.

It errs toward the literal. An owner or a repository may be called `2048`, so an id must stand
where ids do, and never where an owner's name would.
"""

import re

_OWNERS = {"repos": 2} | dict.fromkeys(  # a word, and how many segments after it are names
    (
        *("users", "user", "orgs", "organizations", "owners", "groups", "teams", "projects"),
        *("repositories", "accounts", "tenants", "workspaces", "namespaces", "buckets", "api"),
        *("subscriptions", "installations", "guilds", "channels"),
    ),
    1,
)
# In /WORD/123, any other word might be an owner.
_COLLECTIONS = frozenset(
    (
        *("issues", "issue", "pulls", "pull", "commits", "commit", "comments", "items", "jobs"),
        *("runs", "builds", "files", "packages", "releases", "download", "tickets", "posts"),
        *("messages", "orders", "tasks", "blobs", "blob", "tree", "status", "pages", "events"),
    )
)
_HASH = re.compile(r"(?i)((?:sha\d+:)?)[0-9a-f]{16,}")
_SHORT_HASH = re.compile(r"\d+|(?=.*\d)[0-9a-f]{7,15}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ENDING = r"(\.(?:whl|tar\.\w+|tgz|zip|gem|crate|jar|pom|nupkg|mod|info|json)(?:\.[a-z]\w*)?)"
_VERSION = re.compile(rf"(v?)\d+\.\d[\w.+-]*?{_ENDING}?")
_PACKAGE = re.compile(rf"([\w.+-]+?-v?)\d+\.\d[\w.+!-]*?{_ENDING}")
_SHARD = re.compile(r"[0-9a-f]{2}")
_LONGEST = 256


def generalised(path: str) -> str:
    """`/repos/acme/app/issues/12` becomes `/repos/acme/app/issues/*`."""
    segments = path.split("/")
    found, names = segments[:], 0
    for at in range(2, len(segments)):
        before, segment = segments[at - 1].lower(), segments[at]
        names = names - 1 if names > 1 else 0 if names else _OWNERS.get(before, 0)
        if len(segment) > _LONGEST or names:
            continue
        if package := _PACKAGE.fullmatch(segment):
            found[at] = f"{package[1]}*{package[2]}"
        elif at == 2 and before not in _COLLECTIONS:
            continue
        elif digest := _HASH.fullmatch(segment):
            found[at] = f"{digest[1]}*"
            for shard in (at - 1, at - 2):  # as in /packages/ab/cd/HASH
                if shard < 2 or not _SHARD.fullmatch(segments[shard]):
                    break
                found[shard] = "*"
        elif version := _VERSION.fullmatch(segment):
            found[at] = f"{version[1]}*{version[2] or ''}"
        elif _UUID.fullmatch(segment) or (
            _SHORT_HASH.fullmatch(segment) and (before in _COLLECTIONS or before.endswith("s"))
        ):
            found[at] = "*"
    return "/".join(found)
