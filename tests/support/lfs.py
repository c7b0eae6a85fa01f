"""A `GitServer` that also keeps large files: Git LFS's batch API and its basic transfer."""

import json

from tests.support.git import GitServer
from tests.support.upstream import reply

_JSON = {"Content-Type": "application/vnd.git-lfs+json"}


class LfsServer(GitServer):
    def __init__(self, folder, tls):
        self.objects = {}
        super().__init__(folder, tls)

    def backend(self, request, wire):
        repository, is_lfs, call = request.target.partition("/info/lfs/")
        if not is_lfs:
            return super().backend(request, wire)
        if call == "objects/batch":
            base = f"https://{request['Host']}{repository}/info/lfs/objects"
            return reply(json.dumps(_batch(json.loads(request.body), base)), headers=_JSON)
        if call in ("locks/verify", "objects/verify"):
            return reply('{"ours": [], "theirs": []}', headers=_JSON)
        oid = call.removeprefix("objects/")
        if request.method == "PUT":
            self.objects[oid] = request.body
            return reply()
        return reply(self.objects[oid])


def _batch(asked, base):
    for each in asked["objects"]:
        each["actions"] = {asked["operation"]: {"href": f"{base}/{each['oid']}"}}
        if asked["operation"] == "upload":
            each["actions"]["verify"] = {"href": f"{base}/verify"}
    return {"transfer": "basic", "objects": asked["objects"]}
