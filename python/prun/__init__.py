"""Starts parallel jobs, and runs their collectives."""

from prun._native import __version__

__all__ = ["__version__"]
