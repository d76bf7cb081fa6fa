import os
import shutil

import pytest


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:ldap3.utils.asn1")  # mitmproxy imports it


@pytest.fixture(scope="session")
def program():
    """`program("chromium")` is that program's path. Without it the test is skipped, except in CI, where it fails."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"{name} is not installed")
        return path

    return find
