"""HTTP/1.1 on httptools: small, strict, and the usual way through."""
