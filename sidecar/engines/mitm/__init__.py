"""HTTP/2, gRPC and, on request, HTTP/1, on mitmproxy's connection layers.

Its flows and hooks are left out: they buffer bodies, and let a request go on after an error.
"""
