"""What people do to a broker, on its own machine or over HTTP."""
