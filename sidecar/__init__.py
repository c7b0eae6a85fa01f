"""The sandbox's network edge: the gate, the listeners and the protocol engines."""
