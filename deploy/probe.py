"""probe.py URL [CA_FILE]: exits 0 if the URL answers well. The image has no curl."""

import ssl
import sys
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

if __name__ == "__main__":
    context = ssl.create_default_context(cafile=sys.argv[2] if sys.argv[2:] else None)
    try:
        build_opener(ProxyHandler({}), HTTPSHandler(context=context)).open(sys.argv[1], timeout=5)
    except OSError as error:
        sys.exit(str(error))
