"""Stands for your own port."""

from python_ref import GradScaler

__all__ = ["GradScaler"]
