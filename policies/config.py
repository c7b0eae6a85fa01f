"""The `policy` section of `exeat.yaml`."""

from typing import Annotated

from pydantic import Field

from policies.model import ONE_OR_MANY, ConfigPath, Model, Seconds


class PolicyConfig(Model):
    rego: Annotated[tuple[ConfigPath, ...], ONE_OR_MANY] = ()
    """The team's own Rego, as files and folders, or one built bundle."""
    timeout: Annotated[Seconds, Field(le=60)] = 1
    """For one decision."""
