"""Decoding compressed replies a bounded step at a time, only so that they can be scanned."""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Protocol

from policies.errors import Code, Refusal

MAX_STACKED = 3
MAX_ZSTD_WINDOW = 8 << 20  # RFC 9659
STEP = 128 << 10  # bytes of output

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_WEIGHT = re.compile(rb"[ \t]*q=[01](?:\.[0-9]{0,3})?")  # RFC 9110 section 12.4.2


class Decoder(Protocol):
    explained: int
    """Nothing can be learnt from this many bytes of input but what was already yielded."""

    def decode(self, data: bytes) -> Iterator[bytes]:
        """Yields for each step of work, even one with no output, so that work can be limited."""

    @property
    def complete(self) -> bool:
        """Whether the input may end here."""


def unscannable(why: str) -> Refusal:
    return Refusal(
        Code.UNSCANNABLE_REPLY,
        f"the reply can't be checked for secrets: {why}",
        "ask for it with Accept-Encoding: identity",
    )


def decoders_for(content_encoding: bytes) -> list[Decoder]:
    """In the order in which they apply, which is the reverse of the header's."""
    names = [name.strip() for name in content_encoding.lower().split(b",")]
    names = [name for name in names if name not in (b"", b"identity")]
    if len(names) > MAX_STACKED:
        raise unscannable(f"it has more than {MAX_STACKED} encodings")
    if not all(name in _DECODERS for name in names):  # not quoted: the upstream wrote it
        raise unscannable("its Content-Encoding is not gzip, deflate, br or zstd")
    return [_DECODERS[name]() for name in reversed(names)]


@lru_cache(maxsize=64)
def scannable(accept_encoding: bytes) -> bytes:
    """An Accept-Encoding offer, less what could not be scanned. `*` would invite anything."""
    offers = [offer.strip() for offer in accept_encoding.split(b",")]
    kept = list(filter(_is_scannable, offers))
    return accept_encoding if kept == offers else b", ".join(kept) or b"identity"


def _is_scannable(offer: bytes) -> bool:
    name, _, weight = offer.lower().partition(b";")
    known = name.strip() in _DECODERS or name.strip() == b"identity"
    return known and (not weight or _WEIGHT.fullmatch(weight) is not None)


class _Inflater:
    """What gzip and deflate share: a series of zlib streams, each recognised by two bytes."""

    def __init__(self) -> None:
        self.explained = 0
        self._received = 0
        self._streams = 0
        self._stream: zlib._Decompress | None = None
        self._between = b""

    def decode(self, data: bytes) -> Iterator[bytes]:
        self._received += len(data)
        while data:
            if self._stream is None:
                data = self._begin(self._between + data)
            if (stream := self._stream) is None:
                return
            produced = 0
            while True:
                try:
                    output = stream.decompress(data, STEP)
                except zlib.error:
                    raise unscannable("its compressed data is corrupt") from None
                produced += len(output)
                yield output
                data = stream.unconsumed_tail
                if stream.eof or (not data and len(output) < STEP):
                    break
            if stream.eof:
                data, self._stream = stream.unused_data, None
            if produced or stream.eof:  # otherwise this may be a header, with a name in it
                self.explained = self._received - len(data)

    @property
    def complete(self) -> bool:
        return self._stream is None and self._streams > 0

    def _begin(self, data: bytes) -> bytes:
        """Open a stream if one starts here, and return the bytes for it."""
        raise NotImplementedError

    def _open(self, window_bits: int) -> None:
        self._stream = zlib.decompressobj(window_bits)
        self._streams += 1
        self._between = b""


class _Gzip(_Inflater):
    """RFC 1952. Clients skip zeros between members, and ignore other bytes after the last."""

    def _begin(self, data: bytes) -> bytes:
        if self._streams:
            data = data.lstrip(b"\0")
        self._between = data[:2]  # if it is not a member, all that follows stays unexplained
        if data.startswith(_GZIP_MAGIC):
            self._open(16 + zlib.MAX_WBITS)
        elif len(data) >= 2 and not self._streams:
            raise unscannable("it is labelled gzip, and is not")
        return data


class _Deflate(_Inflater):
    """RFC 9110 means the zlib format by this name, but some servers send the bare stream."""

    def _begin(self, data: bytes) -> bytes:
        if self._streams:
            raise unscannable("it goes on after the end of its compressed data")
        self._between = data
        if len(data) >= 2:
            wrapped = data[0] & 0x0F == 8 and int.from_bytes(data[:2]) % 31 == 0  # RFC 1950
            self._open(zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)
        return data


class _Brotli:
    def __init__(self) -> None:
        import brotli

        self.explained = 0
        self._received = 0
        self._stream = brotli.Decompressor()
        self._error = brotli.error

    def decode(self, data: bytes) -> Iterator[bytes]:
        self._received += len(data)
        output = self._step(data)
        yield output
        while output:
            self.explained = self._received
            if self.complete:
                break
            yield (output := self._step(b""))

    @property
    def complete(self) -> bool:
        return bool(self._stream.is_finished())

    def _step(self, data: bytes) -> bytes:
        try:
            output: bytes = self._stream.process(data, output_buffer_limit=STEP)
        except self._error:
            raise unscannable("its compressed data is corrupt") from None
        return output


class _Zstd:
    """Gives the library one whole block at a time (RFC 8878 section 3.1).

    That bounds each step's output. And half a block decodes to nothing, though its literals can be
    read, so only whole blocks count as explained.
    """

    def __init__(self) -> None:
        import zstandard

        self.explained = 0
        self._library = zstandard
        self._context = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW)
        self._frame = self._context.decompressobj()
        self._buffer = bytearray()
        self._in_frame = False
        self._checksum_size = 0

    def decode(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while (size := self._next_size()) <= len(self._buffer):
            part = bytes(self._buffer[:size])
            del self._buffer[:size]
            if not self._in_frame:
                self._frame = self._context.decompressobj()
                self._checksum_size = part[4] & 4
            try:
                yield self._frame.decompress(part)
            except self._library.ZstdError:
                raise unscannable("its zstd data is corrupt, or needs over 8 MiB") from None
            self._in_frame = not self._frame.eof
            self.explained += size

    @property
    def complete(self) -> bool:
        return not self._in_frame and not self._buffer

    def _next_size(self) -> int:
        """Of the next frame header, block or skippable frame; or of enough bytes to tell."""
        head = bytes(self._buffer[:8])
        if self._in_frame:
            if len(head) < 3:
                return 3
            header = int.from_bytes(head[:3], "little")
            is_last, is_run = header & 1, header >> 1 & 3 == 1
            return 3 + (1 if is_run else header >> 3) + (self._checksum_size if is_last else 0)
        if len(head) < 8:
            return 8
        if _ZSTD_SKIPPABLE.match(head):
            return 8 + int.from_bytes(head[4:], "little")
        if not head.startswith(_ZSTD_MAGIC):
            raise unscannable("it is labelled zstd, and is not")
        return self._library.frame_header_size(head)


_DECODERS: dict[bytes, Callable[[], Decoder]] = {
    b"gzip": _Gzip,
    b"x-gzip": _Gzip,
    b"deflate": _Deflate,
    b"br": _Brotli,
    b"zstd": _Zstd,
}
