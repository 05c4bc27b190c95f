"""Ports that tests plug in."""
