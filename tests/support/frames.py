"""Either end of an HTTP/2 connection, blocking, that sends just the frames it is told to.

client = Peer(wire, client=True)
stream = client.open([(":method", "GET"), ...])
server.reply(server.next_request(), b"hello")
assert client.wait_for_end(stream).body == b"hello"
"""

from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe.frame import GoAwayFrame


@dataclass
class Heard:
    """What has come on one stream."""

    number: int
    fields: list | None = None
    interim: list = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    trailers: list | None = None
    ended: bool = False
    reset: int | None = None

    def __getitem__(self, name):
        return dict(self.fields or ()).get(name)


class Peer:
    """It grants window for what it reads, except on the streams in `held`."""

    def __init__(self, wire, client, settings=None):
        self.wire = wire
        self.h2 = H2Connection(
            H2Configuration(
                client_side=client,
                header_encoding="latin-1",
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self.streams = {}
        self.held = set()
        self.goaway = None
        self._requests = []
        self._pongs = 0
        self.h2.local_settings.update(settings or {})
        self.h2.local_settings.acknowledge()
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.flush()

    # Sending.

    def open(self, fields, end=True, flush=True):
        number = self.h2.get_next_available_stream_id()
        self.streams[number] = Heard(number)
        self.h2.send_headers(number, fields, end_stream=end)
        if flush:
            self.flush()
        return self.streams[number]

    def headers(self, stream, fields, end=False):
        self.h2.send_headers(stream.number, fields, end_stream=end)
        self.flush()

    def reply(self, stream, body=b"", fields=()):
        self.headers(stream, [(":status", "200"), *fields])
        self.send(stream, body, end=True)

    def send(self, stream, data, end=False):
        while data := data[self.send_what_fits(stream, data) :]:
            self.wait(lambda: self.h2.local_flow_control_window(stream.number) > 0)
        if end:
            self.h2.end_stream(stream.number)
            self.flush()

    def send_what_fits(self, stream, data):
        size = min(len(data), self.h2.local_flow_control_window(stream.number))
        step = self.h2.max_outbound_frame_size
        for start in range(0, size, step):
            self.h2.send_data(stream.number, data[start : min(size, start + step)])
        self.flush()
        return size

    def send_until_stalled(self, stream, data, settle):
        """How much went before no more window came. `settle` lets all that is under way arrive."""
        sent = 0
        while size := self.send_what_fits(stream, data[sent:]):
            sent += size
            settle()
            self.sync()
        return sent

    def reset(self, stream, code):
        self.h2.reset_stream(stream.number, code)
        self.flush()

    def go_away(self, last):
        """Without h2's knowledge, since it would send nothing more."""
        self.wire.send(GoAwayFrame(last_stream_id=last).serialize())

    def flush(self):
        if data := self.h2.data_to_send():
            self.wire.send(data)

    # Receiving.

    def next_request(self):
        self.wait(lambda: self._requests)
        return self._requests.pop(0)

    def wait_for_end(self, stream):
        self.wait(lambda: stream.ended or stream.reset is not None)
        return stream

    def wait_for_goaway(self):
        self.wait(lambda: self.goaway)
        return self.goaway

    def sync(self):
        """Return once the other end has dealt with all that was sent to it."""
        for _ in range(2):  # the first answer may be written before the rest of its turn's frames
            pongs = self._pongs
            self.h2.ping(b"12345678")
            self.flush()
            self.wait(lambda pongs=pongs: self._pongs > pongs)

    def release(self, stream):
        self.held.remove(stream.number)
        self.h2.increment_flow_control_window(len(stream.body), stream.number)
        self.flush()

    def wait(self, condition):
        while not condition():
            for event in self.h2.receive_data(self.wire.read_some()):
                self._note(event)
            if not self.goaway:
                self.flush()

    def _note(self, event):
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived(stream_id=number):
                self.streams[number] = Heard(number, event.headers)
                self._requests.append(self.streams[number])
            case events.InformationalResponseReceived():
                stream.interim.append(event.headers)
            case events.ResponseReceived():
                stream.fields = event.headers
            case events.DataReceived():
                stream.body += event.data
                if stream.number not in self.held and not self.goaway:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, stream.number)
            case events.TrailersReceived():
                stream.trailers = event.headers
            case events.StreamEnded():
                stream.ended = True
            case events.StreamReset():
                stream.reset = event.error_code
            case events.PingAckReceived():
                self._pongs += 1
            case events.ConnectionTerminated():
                self.goaway = event
