"""`exeat demo`: the real product, shown against servers that it starts on loopback."""
