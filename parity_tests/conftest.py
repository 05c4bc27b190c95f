import argparse

import pytest

from parity_tests.harness.plugin import ParityPlugin


def pytest_addoption(parser: pytest.Parser) -> None:
    # How `amp-parity check` hands over its flags.
    parser.addoption("--parity-options", default="{}", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    plugin = ParityPlugin(config.getoption("--parity-options", "{}"))
    config.pluginmanager.register(plugin, ParityPlugin.NAME)
