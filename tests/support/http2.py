"""HTTP/2 for `Upstream`. Its script still answers in HTTP/1.1's bytes, with a small whole reply."""

import io
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events

from tests.support.wire import Message, Wire, head


def speak_http2(wire, opening, requests, answer):
    connection = h2.connection.H2Connection(h2.config.H2Configuration(False, "latin-1"))
    connection.initiate_connection()
    streams, data = {}, opening
    while True:
        for event in connection.receive_data(data):
            match event:
                case h2.events.RequestReceived():
                    streams[event.stream_id] = _request(event.headers)
                    requests.append(streams[event.stream_id])
                case h2.events.DataReceived():
                    streams[event.stream_id].body += event.data
                    connection.acknowledge_received_data(len(event.data), event.stream_id)
                case h2.events.TrailersReceived():
                    streams[event.stream_id].trailers = list(event.headers)
                case h2.events.StreamEnded():
                    streams[event.stream_id].complete = True
                    _reply(connection, event.stream_id, answer(streams[event.stream_id]))
        wire.send(connection.data_to_send())
        data = wire.read_some()


def _request(headers):
    pseudo = dict(headers)
    fields = [("host", pseudo[":authority"]), *(f for f in headers if f[0][0] != ":")]
    return Message(head(f"{pseudo[':method']} {pseudo[':path']} HTTP/2", fields))


def _reply(connection, stream, raw):
    script = Wire(SimpleNamespace(recv=io.BytesIO(raw).read))
    reply = script.read_body(script.read_head())
    connection.send_headers(stream, [(":status", str(reply.status)), *reply.headers])
    connection.send_data(stream, reply.body, end_stream=not reply.trailers)
    if reply.trailers:
        connection.send_headers(stream, reply.trailers, end_stream=True)
