"""The addon that stock mitmdump runs: the swap alone, with no policy, budget, audit or scrub."""

import os

from mitmproxy.http import HTTPFlow

PLACEHOLDER, TOKEN = os.environ["PLACEHOLDER"], os.environ["TOKEN"]


def requestheaders(flow: HTTPFlow) -> None:
    if value := flow.request.headers.get("authorization"):
        flow.request.headers["authorization"] = value.replace(PLACEHOLDER, TOKEN)
