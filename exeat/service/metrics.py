"""A service's counters and gauges, in Prometheus's text format."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial

type _Labels = tuple[tuple[str, str], ...]


class Metrics:
    """Safe for several threads. No label may hold anything that a caller chose."""

    def __init__(self, prefix: str = "exeat_broker") -> None:
        self._prefix = prefix
        self._lock = threading.Lock()
        self._meanings: dict[str, str] = {}
        self._samples: defaultdict[str, dict[_Labels, float]] = defaultdict(dict)

    def add(self, name: str, meaning: str, amount: float = 1, **labels: str) -> None:
        """A name that ends in `_total` is a counter, and any other a gauge."""
        with self._lock:
            self._meanings[name], key = meaning, tuple(labels.items())
            self._samples[name][key] = self._samples[name].get(key, 0) + amount

    def counter(self, name: str, meaning: str, **labels: str) -> Callable[[], None]:
        """What adds one. It is shown from now on, or an alert on a rise would miss the first."""
        self.add(name, meaning, 0, **labels)
        return partial(self.add, name, meaning, 1, **labels)

    def set(self, name: str, meaning: str, value: float, **labels: str) -> None:
        with self._lock:
            self._meanings[name] = meaning
            self._samples[name][tuple(labels.items())] = value

    def render(self) -> str:
        lines = []
        with self._lock:
            for name, samples in sorted(self._samples.items()):
                whole = f"{self._prefix}_{name}"
                kind = "counter" if name.endswith("_total") else "gauge"
                lines += [f"# HELP {whole} {self._meanings[name]}", f"# TYPE {whole} {kind}"]
                lines += [f"{whole}{_braced(key)} {value}" for key, value in samples.items()]
        return "\n".join(lines) + "\n"


def _braced(labels: _Labels) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    pairs = ",".join(f'{name}="{value.translate(escapes)}"' for name, value in labels)
    return f"{{{pairs}}}" if pairs else ""
