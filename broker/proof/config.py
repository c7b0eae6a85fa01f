"""The `retention` section of `exeat.yaml`."""

from policies.model import Model, Seconds


class Retention(Model):
    keep: Seconds | None = None
    """How long the audit log's records are kept, such as `400d`. By default, for ever."""
    compress_after: Seconds | None = 86_400
    """How long a sealed segment stays uncompressed. `null` never compresses."""
