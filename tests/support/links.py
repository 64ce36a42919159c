"""Links that a test can slow down or cut."""

import runpy

from support.tools import ROOT

Proxy = runpy.run_path(str(ROOT / "benchmarks" / "proxy.py"))["Proxy"]


def port_of(address):
    return int(address.rpartition(":")[2])
