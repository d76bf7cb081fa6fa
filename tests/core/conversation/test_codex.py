"""What a long conversation of Codex's over HTTP showed."""

from dataclasses import replace

from tests.fakes.driver import Driver
from tests.fakes.work import WORDY, busy


def test_an_epoch_counts_on_no_entry_beyond_openais_look_back():
    """Only the first results are worth masking, and by now the entry before them is out of reach."""
    talk = busy(busy(replace(WORDY, system=WORDY.system * 12), 2, 200), 24, 1)
    driver = Driver("responses", "lossless", mask=False)
    driver.play(talk)
    driver.configure("lossless", mask=True, mask_window=3, expected_turns=100)
    before, sent = driver.judge.requests[-1], driver.send(busy(talk, 1, 1))
    assert sent.seen.usage.read == before.usage.total
