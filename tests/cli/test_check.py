import pytest

from triton_omni.cli.main import main
from triton_omni.engines.decoder.experts import StackedExperts

QUICK = ["check", "--device", "cpu", "--only", "decoder"]


def test_it_passes_and_says_what_it_skipped(capsys):
    assert main(QUICK) == 0
    printed = capsys.readouterr().out
    assert "ok      experts in float32, dense" in printed
    assert "skipped graphs: they need a GPU" in printed


@pytest.mark.parametrize(
    "broken", [lambda self, x, chosen: self.gathered(x, chosen.flip(1)), lambda *_: 1 / 0]
)
def test_an_engine_that_is_wrong_or_raises_fails_it(capsys, monkeypatch, broken):
    monkeypatch.setattr(StackedExperts, "dense", broken)
    assert main(QUICK) == 1
    assert "1 failed." in capsys.readouterr().out
