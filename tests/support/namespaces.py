"""Network namespaces, as machines of a test's own. Making them takes root."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support.tools import need


class Machine:
    def __init__(self, name):
        self.name = name
        self.prefix = ["ip", "netns", "exec", name]

    def ip(self, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self.name, *command.split()], check=True)


@contextmanager
def machine():
    """It has only loopback."""
    need(shutil.which("ip"), "iproute2 is not installed")
    name = f"lahar-{secrets.token_hex(4)}"
    if os.geteuid() or subprocess.run(["ip", "netns", "add", name]).returncode:
        pytest.skip("this user cannot make network namespaces")
    try:
        (made := Machine(name)).ip("link set lo up")
        yield made
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)
