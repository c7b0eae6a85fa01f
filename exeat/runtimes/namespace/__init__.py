"""The default runtime: Linux namespaces, with no root and no other program.

    launcher (runtime.py)          holds the secrets, and serves the listeners
      └─ keeper (keeper.py)        a fresh interpreter with no environment; makes the namespaces
           └─ init (init.py)       process 1: builds the network and the files, then reaps
                └─ the command

Only `runtime.py`, `templates.py` and `problems.py` may import beyond the standard library, this
package and the resident.
"""

DOOR = "\0exeat"  # an abstract name belongs to its network namespace, so each sandbox has its own
