"""A collector on loopback. It reads OTLP with OpenTelemetry's own message definitions."""

import gzip
import json

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)

from tests.support.upstream import Upstream, reply

JSON = {"Content-Type": "application/json"}


def records_in(request):
    """Log records as their attributes, or lines of JSON as they are."""
    body = gzip.decompress(request.body) if request["Content-Encoding"] else request.body
    if request["Content-Type"] == "application/x-ndjson":
        return [json.loads(line) for line in body.splitlines()]
    return [attributes(record) for record in log_records(body)]


def log_records(body):
    export = json_format.Parse(body, ExportLogsServiceRequest())  # an unknown field raises
    return export.resource_logs[0].scope_logs[0].log_records


def attributes(record):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in record.attributes}


def partly(rejected, message):
    partial = {"rejected_log_records": rejected, "error_message": message}
    answer = ExportLogsServiceResponse(partial_success=partial)
    return reply(json_format.MessageToJson(answer), headers=JSON)


class Collector(Upstream):
    """`judge(records)` returns a reply that refuses them, or None to take them."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.taken, self.judge = [], lambda records: None
        self.answer = self._take

    @property
    def paths(self):
        return [record["url.path"] for record in self.taken if "url.path" in record]

    def _take(self, request, _):
        records = records_in(request)
        if refusal := self.judge(records):
            return refusal
        self.taken += records
        return reply("{}", headers=JSON)
