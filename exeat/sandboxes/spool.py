"""What is copied in or out waits in a file with no name, so a slow peer holds up no sandbox."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator
from typing import IO

from exeat.sandboxes.trees import Quota

_CHUNK = 1 << 18


class Download:
    """Iterate over it once. It closes itself at the end; call `close` to give up sooner."""

    def __init__(self, file: IO[bytes], mode: int) -> None:
        file.flush()
        self.size = os.fstat(file.fileno()).st_size
        self.mode = mode
        self._file = file

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._file as file:
            file.seek(0)
            while chunk := await asyncio.to_thread(file.read, _CHUNK):
                yield chunk

    def close(self) -> None:
        self._file.close()


async def fill(file: IO[bytes], chunks: AsyncIterable[bytes], quota: Quota) -> None:
    async for chunk in chunks:
        quota.spend(len(chunk))
        await asyncio.to_thread(file.write, chunk)
    await asyncio.to_thread(file.seek, 0)
