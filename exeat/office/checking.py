"""Whether a request would be allowed, in words that can be sent."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from exeat.config import Config
from exeat.office.chains import chain_of, check_secret_names, standing
from exeat.office.terms import Inquiry, LinkSays, Verdict
from exeat.office.view import View
from exeat.rights import written
from exeat.summary import for_the_operator
from policies.policy import Policy
from sidecar.explain import Particulars, explain


def check(
    view: View,
    config: Config,
    inquiry: Inquiry,
    in_force: Callable[[], AbstractContextManager[Policy]],
) -> Verdict:
    """What the gate would say now, budgets and DNS apart."""
    chain = chain_of(view, config, inquiry.acting, time.time())
    check_secret_names(view, config, chain, inquiry.secrets)
    given = Particulars(
        graphql=inquiry.graphql,
        mcp=inquiry.mcp,
        jsonrpc=inquiry.jsonrpc,
        trust=inquiry.trust,
        now=inquiry.at,
    )
    request = inquiry.method, inquiry.url, inquiry.secrets, inquiry.push, given
    with in_force() as policy:
        said = asyncio.run(explain(policy, chain, config.secrets, config.upstream, *request))
    refusal = standing(view, config, chain) or said.refusal
    links = [
        LinkSays(it.agent, it.allow, it.summary, {at: written(r) for at, r in it.rules.items()})
        for it in said.links
    ]
    return Verdict(
        request=said.request,
        decision="deny" if refusal else said.decision,
        links=links,
        asks=() if refusal else said.asks,
        code=refusal.code.value if refusal else None,
        status=refusal.code.status if refusal else None,
        reason=refusal.reason if refusal else "",
        hint=for_the_operator(refusal.hint) if refusal else "",
        warnings=[*config.warnings, *policy.warnings] if view.unlimited else [],
    )
