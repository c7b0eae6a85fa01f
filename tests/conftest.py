import signal


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and every child would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
