"""The routes that copy files. A body is streamed, up to `sandboxes.max_transfer`."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import replace

from aiohttp import web

from exeat.config.access import Role
from exeat.sandboxes.api import access
from exeat.sandboxes.api.bodies import NewFile, Place
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.api.lifecycle import SANDBOX
from exeat.sandboxes.spool import Download
from exeat.sandboxes.terms import FileInfo
from exeat.service.app import BODY_SECONDS
from exeat.service.errors import BadRequest
from exeat.service.principal import Principal
from exeat.service.routing import route

BYTES, TAR = "application/octet-stream", "application/x-tar"


@route("GET", f"{SANDBOX}/folder", to=Role.LAUNCHER)
async def list_files(service: Keeper, who: Principal, name: str, query: Place) -> list[FileInfo]:
    """What a folder holds. Bytes of a name that are not UTF-8 are shown as escapes."""
    info = await service.find(who, name, access.may_use)
    found = await service.manager.list_files(info.id, query.path)
    return [
        replace(each, name=os.fsencode(each.name).decode(errors="backslashreplace"))
        for each in found
    ]


@route("GET", f"{SANDBOX}/file", to=Role.LAUNCHER, produces=BYTES)
async def read_file(
    service: Keeper, who: Principal, request: web.Request, name: str, query: Place
) -> web.StreamResponse:
    """A file. The header Exeat-Mode has its permissions, in octal."""
    info = await service.find(who, name, access.may_use)
    download = await service.manager.read_file(info.id, query.path, by=who.name)
    return await _send(request, download, BYTES)


@route("PUT", f"{SANDBOX}/file", to=Role.LAUNCHER)
async def write_file(
    service: Keeper, who: Principal, request: web.Request, name: str, query: NewFile
) -> None:
    """Write a file, whole or not at all. Folders on the way are made."""
    info = await service.find(who, name, access.may_use)
    chunks = _received(service, who, info.id, request)
    await service.manager.write_file(info.id, query.path, chunks, by=who.name, mode=query.mode)


@route("GET", f"{SANDBOX}/archive", to=Role.LAUNCHER, produces=TAR)
async def get_archive(
    service: Keeper, who: Principal, request: web.Request, name: str, query: Place
) -> web.StreamResponse:
    """What a folder holds, as a tar archive. The sandbox chose its names and links."""
    info = await service.find(who, name, access.may_use)
    download = await service.manager.get_archive(info.id, query.path, by=who.name)
    return await _send(request, download, TAR)


@route("PUT", f"{SANDBOX}/archive", to=Role.LAUNCHER, consumes=TAR)
async def put_archive(
    service: Keeper, who: Principal, request: web.Request, name: str, query: Place
) -> None:
    """Unpack a plain tar archive into a folder."""
    info = await service.find(who, name, access.may_use)
    chunks = _received(service, who, info.id, request)
    await service.manager.put_archive(info.id, query.path, chunks, by=who.name)


async def _received(
    service: Keeper, who: Principal, identifier: str, request: web.Request
) -> AsyncIterator[bytes]:
    try:
        while chunk := await asyncio.wait_for(request.content.readany(), BODY_SECONDS):
            service.manager.touch(identifier)
            yield chunk
    except (TimeoutError, web.RequestPayloadError):
        raise BadRequest(f"the body was cut short, or paused for {BODY_SECONDS}s") from None
    await service.find(who, identifier, access.may_use)  # an agent may have come meanwhile


async def _send(request: web.Request, download: Download, kind: str) -> web.StreamResponse:
    with closing(download):
        reply = web.StreamResponse(headers={"Content-Type": kind})
        reply.headers["Exeat-Mode"], reply.content_length = f"{download.mode:o}", download.size
        await reply.prepare(request)
        async for chunk in download:
            await reply.write(chunk)
        return reply
