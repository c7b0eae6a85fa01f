import random
from ipaddress import ip_address

import pytest
from dns import message, opcode, rcode

from sidecar.edge import names as module
from sidecar.edge.names import STAND_INS, Names


def look_up(names, name, kind="A"):
    query = message.make_query(name, kind)
    reply = message.from_wire(names.answer(query.to_wire()))
    assert query.is_response(reply)
    return reply.rcode(), [str(record) for records in reply.answer for record in records]


def test_each_name_keeps_a_stand_in_of_its_own():
    names = Names()
    (first,), (second,) = look_up(names, "a.test")[1], look_up(names, "b.test")[1]
    assert ip_address(first) in STAND_INS
    assert look_up(names, "A.Test.") == (rcode.NOERROR, [first])
    assert (names.behind(first), names.behind(second)) == ("a.test", "b.test")
    assert Names().behind(first) == first  # another sandbox's


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("a.test", "AAAA", (rcode.NOERROR, [])),
        ("a.test", "TXT", (rcode.NOERROR, [])),
        ("app.localhost", "A", (rcode.NOERROR, ["127.0.0.1"])),
        ("1.0.18.198.in-addr.arpa", "PTR", (rcode.NXDOMAIN, [])),
        ("2130706433", "A", (rcode.NXDOMAIN, [])),
        (r"a\.b.test", "A", (rcode.NXDOMAIN, [])),
        (r"a\000.test", "A", (rcode.NXDOMAIN, [])),
        (".", "A", (rcode.NXDOMAIN, [])),
    ],
)
def test_what_gets_no_stand_in(name, kind, expected):
    assert look_up(Names(), name, kind) == expected


def test_the_name_unused_for_longest_gives_up_its_address(monkeypatch):
    monkeypatch.setattr(module, "MAX_NAMES", 2)
    names = Names()
    a, b, again, c = map(names.stand_in, ["a.test", "b.test", "a.test", "c.test"])
    assert (again, c) == (a, b)
    assert (names.behind(a), names.behind(c)) == ("a.test", "c.test")


def test_only_a_plain_query_is_answered():
    query = message.make_query("a.test", "A")
    assert Names().answer(message.make_response(query).to_wire()) is None
    query.set_opcode(opcode.STATUS)
    assert message.from_wire(Names().answer(query.to_wire())).rcode() == rcode.NOTIMP


def test_a_damaged_packet_is_dropped_or_answered_under_its_id():
    dice, names = random.Random(1), Names()
    for _ in range(3000):
        packet = bytearray(message.make_query("api.test", "A", use_edns=True, id=7).to_wire())
        for _ in range(dice.randint(1, 3)):
            packet[dice.randrange(len(packet))] = dice.choice([0, 1, 0xC0, dice.randrange(256)])
        reply = names.answer(bytes(packet[: dice.choice([None, dice.randrange(40)])]))
        assert reply is None or reply[:2] == packet[:2]
