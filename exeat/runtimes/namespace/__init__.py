"""The default runtime: Linux namespaces, with no root and no other program.

    launcher (runtime.py)          holds the secrets, and serves the listeners
      └─ keeper (keeper.py)        a fresh interpreter with no environment; makes the namespaces
           └─ init (init.py)       process 1: builds the network and the files, then reaps
                └─ the command

Only `runtime.py` and `problems.py` may import beyond the standard library and this package.
"""

DOOR = "\0exeat"  # an abstract name belongs to its network namespace, so each sandbox has its own
