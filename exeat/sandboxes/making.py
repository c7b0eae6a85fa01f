"""Makes a new sandbox, and runs its profile's set-up."""

from exeat.launcher import launched_by
from exeat.placement import Placement, floor_of, place_lasting, strongest
from exeat.sandboxes.commands import Asked
from exeat.sandboxes.running import Running
from exeat.sandboxes.site import Site, in_thread
from exeat.sandboxes.store import FIRST_FILES, new_id
from exeat.terminal import printable
from policies.errors import ExeatError

_TAIL = 2000  # bytes of a failed set-up's output that are shown


async def make(site: Site, profile: str | None, least: str) -> Running:
    """It has no agent, no process but the resident, and no record yet."""
    config = site.config
    if profile in config.profiles and (agent := config.profiles[profile].setup_agent):
        least = strongest(least, floor_of(config, await site.look_at(agent, None)))
    placement = await in_thread(place_lasting, config, profile, least)
    identifier = new_id()
    try:
        await in_thread(site.store.make, identifier)
        running = await start(site, identifier, FIRST_FILES, placement, placement.profile.setup)
    except BaseException:
        await in_thread(site.store.remove, identifier)
        raise
    return running


async def start(
    site: Site, identifier: str, files: str, placement: Placement, setup: str | None = None
) -> Running:
    writable = placement.profile.workspace != "ro"
    running = Running(site, identifier, placement)
    await running.start(site.store.folder(identifier) / files, writable=writable or bool(setup))
    if setup:
        try:
            await _set_up(site, running, setup)
        except BaseException:
            await running.halt("failed")
            raise
        if not writable:
            await running.halt("set_up")
            return await start(site, identifier, files, placement)
    return running


async def discard(site: Site, running: Running) -> None:
    await running.halt("removed")
    await in_thread(site.store.remove, running.id)


async def _set_up(site: Site, running: Running, script: str) -> None:
    """What it leaves running is killed: that would pass for whoever is attached next."""
    profile, by, tail = running.placement.profile, launched_by(), b""
    if agent := profile.setup_agent:
        await running.bind(agent, None, by, {})
    execution = await running.exec(Asked(["/bin/sh", "-ec", script], profile.setup_timeout), agent)
    async for output in execution:
        tail = (tail + output.data)[-_TAIL:]
    ended = await execution.wait()
    execution.stop("set_up")
    await execution.gone.wait()
    if agent:
        await running.unbind(agent, "set_up")
    await running.warden.catch_up()
    site.record("setup", running.id, by, profile=running.placement.label, exit_code=ended.code)
    if ended.code:
        how = f"was stopped ({ended.stopped})" if ended.stopped else f"exited with {ended.code}"
        said = [printable(line) for line in tail.decode(errors="replace").splitlines()[-10:]]
        raise ExeatError(
            "\n  ".join([f"the setup of the profile {running.placement.name} {how}", *said]),
            "correct it" if agent else "if it needs the network, give the profile a setup_agent",
        )
