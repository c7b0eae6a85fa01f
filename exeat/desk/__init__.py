"""What an agent can ask of its launcher: who it is, and sub-agents. See `docs/delegation.md`.

    http://exeat.internal/ ─▶ api.py ──────┐
                                           ├─▶ orders.py ─▶ family.py ─▶ the sidecar
    inside.py ─▶ door.py ─▶ siblings.py ───┘

`inside.py` and `door.py` run in the sandbox, where there is only the standard library.
"""
