"""`exeat.yaml`: reading it, checking it, and saying what is wrong with it."""

from exeat.config.loader import load
from exeat.config.model import Config

__all__ = ["Config", "load"]
