"""What a monitor alerts on."""


def test_counters_of_trouble_are_there_before_the_first(fleet):
    lines = fleet.ask("GET", "/metrics").text.splitlines()
    assert "exeat_broker_journal_rejections_total 0" in lines
    assert "exeat_broker_failed_sign_ins_total 0" in lines
    assert 'exeat_broker_chore_failures_total{chore="sweep"} 0' in lines


def test_a_shipment_of_a_writer_that_the_broker_never_knew_is_counted(fleet, caplog):
    shipment = {"writer": "0" * 16, "part": 1, "offset": 0, "lines": ""}
    assert (
        fleet.ask("POST", "/v1/sidecar/journal", fleet.enrolment("web-1"), shipment).status == 409
    )
    assert "exeat_broker_journal_rejections_total 1" in fleet.ask("GET", "/metrics").text
    assert "did not register that writer" in caplog.text
