"""The edge: listeners, CONNECT, SOCKS5, DNS and client TLS. It hands engines a clear stream."""
