"""Counters, in Prometheus's text format. No label holds anything that an agent chose."""

from collections import Counter

from policies.errors import Code


class Metrics:
    def __init__(self) -> None:
        self.allowed = self.bytes_sent = self.bytes_received = 0
        self.refused: Counter[Code] = Counter()
        self.failed: Counter[Code] = Counter()

    def settled(self, code: Code | None, refused: bool, sent: int, received: int) -> None:
        self.allowed += not refused
        self.bytes_sent += sent
        self.bytes_received += received
        if code:
            (self.refused if refused else self.failed)[code] += 1

    def render(self, connections: int, exchanges: int) -> str:
        def by_code(counts: Counter[Code]) -> dict[str, int]:
            return {f'{{code="{code}"}}': count for code, count in sorted(counts.items())}

        decisions = {'{decision="allow"}': self.allowed, '{decision="deny"}': self.refused.total()}
        directions = {
            '{direction="sent"}': self.bytes_sent,
            '{direction="received"}': self.bytes_received,
        }
        families = (
            ("requests_total", "Requests that have ended, by decision.", decisions),
            ("refusals_total", "Requests refused before anything left.", by_code(self.refused)),
            ("failures_total", "Allowed requests that failed or were cut.", by_code(self.failed)),
            ("bytes_total", "Bytes charged for requests that have ended.", directions),
            ("open_connections", "Connections from sandboxes.", {"": connections}),
            ("open_requests", "Requests and tunnels under way.", {"": exchanges}),
        )
        lines = []
        for name, meaning, samples in families:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP exeat_{name} {meaning}", f"# TYPE exeat_{name} {kind}"]
            lines += [f"exeat_{name}{labels} {value}" for labels, value in samples.items()]
        return "\n".join(lines) + "\n"
