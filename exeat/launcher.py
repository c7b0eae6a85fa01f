"""Who is running exeat, for the audit log."""

import os
import pwd


def launched_by() -> str:
    """From the kernel and not from $USER, which anyone can set."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid:{os.getuid()}"
