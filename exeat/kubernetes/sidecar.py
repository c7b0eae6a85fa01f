"""A pod's sidecar: one station, one door, and at most one agent in its life."""

import asyncio
import socket

from exeat.config import Config
from exeat.config.joining import BrokerLink
from exeat.environment import write_trust_files
from exeat.identity import Identity
from exeat.kubernetes import layout
from exeat.kubernetes.surroundings import Claim, Surroundings, listen, until_stopped
from exeat.session import Session
from exeat.station import Station
from exeat.terminal import note
from policies.errors import ExeatError
from sidecar.listeners import Listeners

RUNTIME = "kubernetes"
RETRY_SECONDS = 2


async def serve(broker_url: str, isolation: str, drain: float) -> None:
    pod = Surroundings.read()
    link = {"url": broker_url, "token": f"file:{layout.TOKEN_FILE}", "ca_file": pod.ca_file}
    listeners = Listeners(
        proxy=listen(layout.PROXY_PORT),
        transparent=listen(layout.TRANSPARENT_PORT),
        dns_udp=listen(layout.DNS_PORT, kind=socket.SOCK_DGRAM),
        dns_tcp=listen(layout.DNS_PORT),
    )
    async with Station.open(Config("", broker=BrokerLink.model_validate(link))) as station:

        async def admit(claim: Claim) -> Session:
            session = await station.admit(
                Identity.of(station.config, claim.agent, claim.task),
                sandbox=pod.sandbox,
                runtime=RUNTIME,
                isolation=isolation,
                placeholders=pod.placeholders,
            )
            note(f"serving {session.chain.path}")
            return session

        async def admit_when_claimed() -> Session:
            note("waiting for a claim; until then every request is refused")
            claim, said = await pod.claimed(), ""
            while True:
                try:
                    return await admit(claim)
                except ExeatError as error:
                    if said != (said := str(error)):
                        note(f"can't run as {claim.agent}, and will keep trying: {error}")
                await asyncio.sleep(RETRY_SECONDS)

        async def work() -> None:
            write_trust_files(layout.TRUST_FOLDER, station.ca_pem, station.config.upstream.ca_file)
            # Before the door opens: after a restart, the workload's calls are waiting behind it.
            session = await admit(claim) if (claim := pod.claim()) else None
            door = await station.open_door(listeners, sandbox=pod.sandbox, runtime=RUNTIME)
            if session:
                session.enter(door, default=True)
            # Last, since the kubelet starts the workload as soon as this port answers.
            await station.sidecar.serve_admin(listen(layout.ADMIN_PORT, "0.0.0.0"))
            if not session:
                (await admit_when_claimed()).enter(door, default=True)

        await until_stopped(work())
        await station.sidecar.drain(drain)
