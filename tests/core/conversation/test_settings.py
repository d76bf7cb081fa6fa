import re

import pytest

from pxcache_core.steps.settings import PROFILES, STEP_NAMES, Settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": "best"}, "profile must be one of observe, lossless, balanced, max, not 'best'"),
        ({"mask_windows": 3}, "there is no option mask_windows; did you mean mask_window?"),
        ({"mask_window": 0}, "mask_window must be a whole number of 1 or more, not 0"),
        ({"mask_window": "3"}, "mask_window must be a whole number of 1 or more, not '3'"),
        ({"max_pages": 2.5}, "max_pages must be a whole number"),
        ({"chars_per_token": float("nan")}, "chars_per_token must be a number of 0 or more, not nan"),
        ({"mask": "false"}, "mask must be true or false, not 'false'"),
        ({"mask_never": "Read"}, "mask_never must be a list of strings, not 'Read'"),
        ({"pin_tools": [1]}, "pin_tools must be a list of strings"),
        ({"pin_patterns": ["("]}, "pin_patterns must be regular expressions; '(' is not"),
        ({"turn_meta_tags": ["<meta>"]}, "turn_meta_tags must be bare tag names"),
        ({"budget_chars": 5000}, "must add up to at most budget_chars"),
        ({"context_pack": "src"}, "context_pack must be a function, not 'src'"),
    ],
)
def test_a_wrong_value_is_refused_with_what_is_allowed(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Settings.of(**options)


def test_an_option_overrides_its_profile():
    assert (Settings.of("max").value("collapse"), Settings.of("max", collapse=False).value("collapse")) == (True, False)


@pytest.mark.parametrize("profile", PROFILES)
def test_what_every_profile_keeps_to(profile):
    settings = Settings.of(profile)
    risky = ("terse", "compact_inputs", "image_reminders", "move_environment", "context_editing", "keep_originals")
    assert not any(settings.value(name) for name in risky)
    assert settings.value("mask_window") >= 6
    assert settings.is_passive == (profile == "observe")
    assert settings.without(STEP_NAMES).is_passive
