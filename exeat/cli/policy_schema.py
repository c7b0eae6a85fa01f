"""Print the JSON Schema of exeat.yaml, with which editors complete and check it.

For the YAML language server, save it and start the configuration with this line:
  # yaml-language-server: $schema=exeat.schema.json
"""

import argparse
import json

from exeat.toolkit.schema import config_schema
from policies.reads import INPUT_SCHEMA

EXAMPLES = """\
  exeat policy schema > exeat.schema.json
  exeat policy schema --input > input.schema.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", action="store_true", help="print that of Rego's input instead")


def run(args: argparse.Namespace) -> int:
    schema = json.loads(INPUT_SCHEMA.read_bytes()) if args.input else config_schema()
    print(json.dumps(schema, indent=2))
    return 0
