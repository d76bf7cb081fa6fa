from pxcache_addon.reporting.words import PROFILE_SENTENCES, STEP_PHRASES, step_phrases
from pxcache_core.steps.settings import PROFILES, STEP_NAMES


def test_every_step_and_every_profile_has_its_words():
    assert STEP_PHRASES.keys() >= STEP_NAMES
    assert tuple(PROFILE_SENTENCES) == PROFILES


def test_a_profiles_sentence_does_not_go_on_from_another():
    assert not any(sentence.startswith("Also") for sentence in PROFILE_SENTENCES.values())


def test_a_step_from_a_newer_release_is_shown_by_its_name():
    assert step_phrases(["logs", "strip_colours"]) == "routine log lines left out, strip colours"
