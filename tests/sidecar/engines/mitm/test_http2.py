"""A few bytes of HTTP/2 may not cost much memory, or much work."""

from pathlib import Path

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import HeadersFrame, SettingsFrame, WindowUpdateFrame
from mitmproxy.proxy import events

from sidecar.caller import MAX_RECENT
from sidecar.engines.mitm.http2 import ServerLayer
from sidecar.engines.mitm.http2_client import MAX_RESETS
from sidecar.engines.mitm.layers import drive

WINDOW = SettingCodes.INITIAL_WINDOW_SIZE


@pytest.fixture
def layer():
    layer = ServerLayer(65536)
    drive(layer, events.Start(), [])
    layer.read(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SettingsFrame(0, {WINDOW: 0}).serialize(), [])
    return layer


def test_unknown_settings_are_not_kept(layer):
    layer.read(SettingsFrame(0, {WINDOW: 7} | dict.fromkeys(range(100, 200), 1)).serialize(), [])

    assert layer.h2_conn.remote_settings.initial_window_size == 7
    assert set(layer.h2_conn.remote_settings) <= set(SettingCodes)


def test_many_window_updates_in_one_read_visit_a_waiting_stream_once(layer, monkeypatch):
    frames, visits = layer.h2_conn, []
    layer.read(HeadersFrame(1, b"\x82\x87\x84", flags=["END_HEADERS"]).serialize(), [])
    frames.send_headers(1, [(b":status", b"200")])
    frames.send_data(1, b"waits for window")
    monkeypatch.setattr(frames, "stream_window_updated", visits.append)

    layer.read(WindowUpdateFrame(0, 1).serialize() * 100, [])

    assert visits == [1]


def test_changing_settings_without_end_ends_the_connection(bed, sidecar):
    client = sidecar.http2(bed.h1)

    client.wire.send(SettingsFrame(0, {WINDOW: 1}).serialize() * 2 * MAX_RESETS)

    assert client.wait_for_goaway().error_code == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.slow
def test_a_refusal_that_is_left_unread_does_not_keep_its_requests_head(bed, sidecar):
    client = sidecar.http2(bed.h1, {WINDOW: 0})
    statm = Path(f"/proc/{sidecar.served.process.pid}/statm")

    def pages_after(refusals):
        for _ in range(refusals):
            stream = client.open(bed.h1.fields("/", *[("a", "b")] * 4000))
            client.wait(lambda stream=stream: stream.fields)
        return int(statm.read_text().split()[1])

    before = pages_after(2 * MAX_RECENT)  # which are kept, for the agent to ask about

    assert pages_after(80) - before < 6000  # 10,000 with the heads; garbage comes to 3,000
