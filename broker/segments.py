"""The journal's files: starting one, appending to it, signing it, and sealing a dead writer's."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from broker.heads import Head, Heads, State, sign_head
from broker.home import private_folder, sync
from broker.keys import local_key
from broker.records import VERSION, Position, encode, follow, seal
from broker.writers import forget, is_alive


class Segment:
    """A file that only this process writes. Its `position` is always the end of a whole batch."""

    def __init__(self, path: Path, head: Head) -> None:
        self.head = head  # the last that was signed
        self.position = Position()
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._ragged = False

    def append(self, bodies: list[bytes]) -> None:
        """All of the records, or `OSError` and none: a refused request must not read as allowed."""
        data, end = seal(bodies, self.position)
        try:
            self.trim()
            written = os.write(self.descriptor, data)
            while written < len(data):  # only the next write says why this one was short
                written += os.write(self.descriptor, data[written:])
        except OSError:
            self._ragged = True
            with suppress(OSError):
                self.trim()
            raise
        self.position = end

    def trim(self) -> None:
        """Take back what a failed write left."""
        if self._ragged:
            os.ftruncate(self.descriptor, self.position.size)
            self._ragged = False


class Segments:
    """One writer's access to the journal. Every method blocks."""

    def __init__(self, home: Path, writer: str, clock: Callable[[], float]) -> None:
        self.writer = writer
        self._home = home
        self._clock = clock
        self._folder = private_folder(home / "journal")
        self._key = local_key(home, "journal")
        self._heads = Heads(home)
        self._starting: Head | None = None

    def close(self) -> None:
        self._heads.close()

    def start(self) -> Segment:
        """Registered before it exists and signed before it is used, so no crash looks like loss."""
        head = self._starting = self._starting or self._heads.register(self.writer, self._sign)
        path = self._folder / head.segment
        path.unlink(missing_ok=True)  # left by an attempt that failed
        segment = Segment(path, head)
        try:
            header = {"type": "segment", "time": self._clock(), "v": VERSION}
            segment.append([encode(header | {"number": head.number, "writer": self.writer})])
            sync(self._folder)
            self.checkpoint(segment)
        except BaseException:
            os.close(segment.descriptor)
            raise
        self._starting = None
        return segment

    def checkpoint(self, segment: Segment, state: State = "open") -> None:
        """Records reach the disk before the head that vouches for them."""
        head = segment.head._replace(state=state, position=segment.position)
        os.fsync(segment.descriptor)
        self._heads.advance(head, self._sign(head))
        segment.head = head

    def finish(self, segment: Segment) -> None:
        segment.trim()
        self.checkpoint(segment, "closed")
        os.close(segment.descriptor)

    def is_in_place(self, segment: Segment) -> bool:
        """False once the file has been removed or replaced: what is written to it now is lost."""
        try:
            named = (self._folder / segment.head.segment).stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(named, os.fstat(segment.descriptor))

    def recover(self) -> None:
        """Sign what dead writers wrote after their last heads, so that it can't be cut later."""
        for number, writer in self._heads.open_segments():
            if writer == self.writer or is_alive(self._home, writer):
                continue
            from broker.proof.keyring import JournalKeys  # rarely needed, so not at start-up

            head = JournalKeys(self._home).head(self._heads.token(number), number)
            if head and head.state == "open":  # a bad head is evidence, and is left as it is
                head = head._replace(state="recovered", position=self._end(head))
                self._heads.advance(head, self._sign(head))
                forget(self._home, writer)

    def _end(self, head: Head) -> Position:
        end = head.position
        with suppress(FileNotFoundError), (self._folder / head.segment).open("rb") as file:
            end = max(follow(file, end), default=end)
            os.fsync(file.fileno())
        return end

    def _sign(self, head: Head) -> str:
        return sign_head(head, self._key, self._clock())
