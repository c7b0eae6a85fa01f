"""Fuzz one target with atheris. The options are libFuzzer's, such as -max_total_time=60.

python -m tests.fuzz hosts|paths|chains|scrubber [OPTION ...]

A target is a module with `SEEDS`, and a `check(data)` that raises when a promise is broken.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris


def main(name, *options):
    with atheris.instrument_imports(include=["policies", "broker", "tokenizer"]):
        target = import_module(f"tests.fuzz.{name}")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *options], target.check)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
