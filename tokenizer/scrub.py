"""Keeping a secret that an upstream echoes from reaching the sandbox.

A reply with no match keeps its bytes. A match in plain content is masked at equal length.
Compressed content is decoded to be scanned, passed on unchanged once clear, and cut off on a match.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from policies.errors import Code, Refusal
from tokenizer.encodings import Decoder, decoders_for, scannable, unscannable
from tokenizer.forms import forms_of
from tokenizer.matcher import MAX_LITERAL, Matcher, Span, Widened
from tokenizer.secret import Secret, scrubbable

__all__ = ["BodyScrubber", "Scrubber", "scannable"]

MAX_VALUES = 32  # remembered for each secret: the current one, and those rotated out
MAX_RETIRED = 64  # values whose holders have ended
UNGUESSABLE = 32  # bytes in a value that may be masked for an agent that has no right to it
MAX_HELD = 4 << 20  # compressed bytes that wait to be cleared

# A reply may decode to MAX_RATIO times its size, and to BURST bytes more than that at a stretch.
MAX_RATIO = 200
BURST = 32 << 20
_STEP_COST = 2048  # the least that a step counts for, since empty blocks take time too
_NESTED_COST = 20  # what a byte counts for if it must be decoded again
_SLICE = 32 << 10  # of input to a decoder, which copies what it leaves unread


class BodyScrubber(Protocol):
    matched: bool

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        """What may be passed on now, which can be nothing. Raises `Refusal` to end the reply."""


class Scrubber:
    """Knows each value that this process has loaded, and applies it to streams already open."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, Secret] = {}
        self._values: dict[Hashable, dict[tuple[bytes, ...], set[bytes]]] = {}
        self._retired: deque[Hashable] = deque()
        self._matcher: Matcher | None = None
        self._views = WeakSet[_View]()
        self._compiled = WeakValueDictionary[frozenset[bytes], Matcher]()  # for views to share

    def learn(self, secret: Secret) -> None:
        if self._latest.get(secret.slot) is secret:
            return
        values, value = self._values.setdefault(secret.slot, {}), secret.reveal_all()
        if value not in values:
            for each in (self, *self._views):
                each._matcher = None
        values[value] = values.pop(value, set()) or _forms(value)  # the newest comes last
        if len(values) > MAX_VALUES:
            del values[next(iter(values))]
        self._latest[secret.slot] = secret

    def retire(self, slot: Hashable) -> None:
        """Its values are out of use, and are forgotten once enough others have followed."""
        if slot in self._values:
            self._retired.append(slot)
        if len(self._retired) > MAX_RETIRED:
            oldest = self._retired.popleft()
            self._values.pop(oldest, None)
            self._latest.pop(oldest, None)

    def view(self) -> "Scrubber":
        """For one of many sandboxes, which must learn nothing of another's values by a mask."""
        self._views.add(view := _View(self))
        return view

    def grant(self, names: Iterable[str]) -> None:
        """These secrets are its sandbox's own from now on. Only a view tells any apart."""

    def also(self, values: Iterable[bytes]) -> "Scrubber":
        """For one request, whose signatures are not worth compiling a new matcher for."""
        return _Also(self, _forms(piece for value in values for piece in scrubbable(value)))

    def refusing(self) -> "Scrubber":
        """One that raises where this would mask."""
        return _Refusing(self)

    def scrub(self, data: bytes) -> bytes:
        """Mask a complete piece, such as a head or a message. If clean, it is the same object."""
        spans = self.matcher().spans(data)
        return _masked(data, spans) if spans else data

    def body(self, content_encoding: bytes = b"") -> BodyScrubber:
        """Raises `Refusal` if the encoding can't be scanned."""
        if content_encoding and (decoders := decoders_for(content_encoding)):
            return _CompressedBody(self, decoders)
        return _PlainBody(self)

    def matcher(self) -> Matcher:
        if self._matcher is None:
            known = (forms for values in self._values.values() for forms in values.values())
            self._matcher = Matcher(set[bytes]().union(*known))
        return self._matcher


class _View(Scrubber):
    """What it learns itself is masked here alone, since its agent may have chosen that text.

    Another agent's short value is left out, or a list of guesses would come back with it marked.
    """

    def __init__(self, base: Scrubber) -> None:
        super().__init__()
        self._base = base
        self._names: frozenset[str] = frozenset()

    def grant(self, names: Iterable[str]) -> None:
        if not self._names.issuperset(names):
            self._names, self._matcher = self._names.union(names), None

    def matcher(self) -> Matcher:
        if self._matcher is None:
            compiled, literals = self._base._compiled, frozenset[bytes]().union(*self._seen())
            self._matcher = compiled[literals] = compiled.get(literals) or Matcher(literals)
        return self._matcher

    def _seen(self) -> Iterator[set[bytes]]:
        for values in self._values.values():
            yield from values.values()
        for slot, values in self._base._values.items():
            own = self._base._latest[slot].name in self._names
            for pieces, forms in values.items():
                long = [piece for piece in pieces if len(piece) >= UNGUESSABLE]
                yield forms if own or len(long) == len(pieces) else _forms(long)


class _Also(Scrubber):
    def __init__(self, base: Scrubber, literals: set[bytes]) -> None:
        self._base = base
        self._literals = literals
        self._widened = Widened(base.matcher(), literals)

    def matcher(self) -> Matcher:
        if self._widened.base is not self._base.matcher():
            self._widened = Widened(self._base.matcher(), self._literals)
        return self._widened


class _Refusing(Scrubber):
    def __init__(self, base: Scrubber) -> None:
        self._base = base
        self._alarm = _Alarm(base.matcher(), ())

    def matcher(self) -> Matcher:
        if self._alarm.base is not self._base.matcher():
            self._alarm = _Alarm(self._base.matcher(), ())
        return self._alarm


class _Alarm(Widened):
    def spans(self, data: bytes) -> list[Span]:
        if self.base.spans(data):
            raise Refusal(Code.SECRET_ECHOED, "the upstream sent a secret back")
        return []


def _forms(values: Iterable[bytes]) -> set[bytes]:
    return set[bytes]().union(*map(forms_of, values))


class _PlainBody:
    __slots__ = ("_held", "_held_masked", "_scrubber", "matched")

    def __init__(self, scrubber: Scrubber) -> None:
        self.matched = False
        self._scrubber = scrubber
        self._held = self._held_masked = b""  # both, as one match may overlap the next

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        matcher = self._scrubber.matcher()
        output = data = self._held + chunk
        spans = matcher.spans(data)
        if spans or self._held_masked != self._held:
            self.matched = True
            output = _masked(self._held_masked + chunk, spans)
        cut = len(data) if last else len(data) - matcher.undecided(data)
        self._held, self._held_masked = data[cut:], output[cut:]
        return output[:cut]


class _Layer:
    """The bytes of a reply at one stage of decoding: as sent, half decoded, or plain."""

    def __init__(self) -> None:
        self.size = 0
        self.end = b""  # enough to find a match that spans two pieces
        # (a, b): this layer's first a bytes say no more than the next layer's first b.
        self._marks: deque[tuple[int, int]] = deque()
        self._cleared = 0

    def mark(self, explained: int, decoded: int) -> None:
        if self._marks and self._marks[-1][1] == decoded:
            self._marks.pop()
        self._marks.append((explained, decoded))

    def cleared(self, cleared_in_next: int) -> int:
        while self._marks and self._marks[0][1] <= cleared_in_next:
            self._cleared = self._marks.popleft()[0]
        return self._cleared


class _CompressedBody:
    """Compressed bytes leave only when all that they decode to is known not to start a secret."""

    def __init__(self, scrubber: Scrubber, decoders: list[Decoder]) -> None:
        self.matched = False
        self._scrubber = scrubber
        self._decoders = decoders
        self._layers = [_Layer() for _ in range(len(decoders) + 1)]
        self._held = bytearray()
        self._credit = BURST
        self._refusal: Refusal | None = None

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        if self._refusal:
            raise self._refusal
        try:
            self._credit = min(self._credit, BURST) + MAX_RATIO * len(chunk) + 16 * _STEP_COST
            self._scan(0, chunk)
            self._held += chunk
            return self._finish() if last else self._release()
        except Refusal as refusal:
            self._refusal = refusal
            raise

    def _scan(self, depth: int, data: bytes) -> None:
        """Every layer is searched: file names, comments and trailing bytes are not compressed."""
        layer = self._layers[depth]
        joined = layer.end + data
        if self._scrubber.matcher().spans(joined):
            self.matched = True
            raise Refusal(
                Code.SECRET_ECHOED,
                "the upstream sent a secret back in a compressed reply",
                "ask for it with Accept-Encoding: identity, and the secret is masked instead",
            )
        layer.size += len(data)
        layer.end = joined[-MAX_LITERAL:]
        if depth == len(self._decoders):
            return
        decoder = self._decoders[depth]
        cost = 1 if decoder is self._decoders[-1] else _NESTED_COST
        for start in range(0, len(data), _SLICE):
            for output in decoder.decode(data[start : start + _SLICE]):
                self._credit -= max(cost * len(output), _STEP_COST)
                if self._credit < 0:
                    raise unscannable(f"it expands to over {MAX_RATIO} times its size")
                if output:
                    self._scan(depth + 1, output)
            layer.mark(decoder.explained, self._layers[depth + 1].size)

    def _release(self) -> bytes:
        *encoded, plain = self._layers
        cleared = plain.size - self._scrubber.matcher().undecided(plain.end)
        for layer in reversed(encoded):
            cleared = layer.cleared(cleared)
        count = len(self._held) - (encoded[0].size - cleared)
        output = bytes(self._held[:count])
        del self._held[:count]
        if len(self._held) > MAX_HELD:
            raise unscannable(f"over {MAX_HELD >> 20} MiB of it decodes to nothing")
        return output

    def _finish(self) -> bytes:
        for layer, decoder in zip(self._layers, self._decoders, strict=False):
            if layer.size and not decoder.complete:
                raise unscannable("its compressed data is cut short")
        output, self._held = bytes(self._held), bytearray()
        return output


def _masked(data: bytes, spans: list[Span]) -> bytes:
    masked = bytearray(data)
    for start, end in spans:
        masked[start:end] = b"*" * (end - start)
    return bytes(masked)
