"""Telling a loader's rows apart: by tracking the loader, or by having the dataset bring ids."""

from .indexed import Indexed
from .tracking import track

__all__ = ["Indexed", "track"]
