"""exeat beside Squid and mitmdump, on loopback. docs/performance.md gives the method."""
