import json
from dataclasses import replace

import pytest

from lahar.cli.device_check import check_device
from lahar.protocol.errors import LaharError
from lahar.worker.checks.cases import CASES
from lahar.worker.kernels.plain_matmul import PlainMatmul
from support.commands import complaint, lahar, output
from support.gpu import slow

pytestmark = pytest.mark.full


@pytest.mark.parametrize("case", [name if name == "sampling" else slow(name) for name in CASES])
def test_a_sound_device_passes(case):
    found = json.loads(output(lahar("devices", "--check", "--json", "--case", case)))
    assert found["device"]["bandwidth_gbps"] > 0
    assert {(each["case"], each["is_right"]) for each in found["outcomes"]} == {(case, True)}
    assert all(each["dispatch_ns"] for each in found["outcomes"])


def test_one_wrong_variant_fails_it(monkeypatch, capsys):
    sound = PlainMatmul.dispatches

    def faulty(*arguments):
        return (replace(each, groups=(1, 1, 1)) for each in sound(*arguments))

    monkeypatch.setattr(PlainMatmul, "dispatches", faulty)
    with pytest.raises(LaharError, match=r"1 run of \d+ differed from NumPy"):
        check_device("auto", ["f32"], as_json=False)
    assert "GFLOP/s" in capsys.readouterr().out


def test_an_unknown_case():
    assert "choose from attention" in complaint(lahar("devices", "--check", "--case=nope"))
