import runpy
from pathlib import Path

import pytest
from mitmproxy.optmanager import OptManager

from pxcache_addon.proxy import options
from pxcache_core.settings import PROFILES, Settings


def read(*assignments, **from_yaml):
    """As mitmproxy does it: options are given before the script declares them."""
    manager = OptManager()
    manager.set(*(options.PREFIX + assignment for assignment in assignments), defer=True)
    manager.update_defer(**{options.PREFIX + name: value for name, value in from_yaml.items()})
    for declaration in options.declarations():
        manager.add_option(*declaration)
    options.adopt_deferred(manager)
    return options.read(manager)


@pytest.mark.parametrize("profile", PROFILES)
def test_unset_options_follow_the_profile(profile):
    assert read(f"profile={profile}").settings == Settings.of(profile)


def test_the_default_profile_is_balanced():
    assert read().settings == Settings.of("balanced")


def test_an_option_wins_over_the_profile():
    settings = read("profile=max", "collapse=Off", "terse=true", "mask=auto", "page_wrap=0", "mask_window=9").settings
    assert settings == Settings.of("max", collapse=False, terse=True, mask_window=9)


def test_lists_split_at_commas_except_patterns():
    settings = read("mask_never=Read, Grep", "mask_never=Task", "pin_patterns=a{1,3}").settings
    assert (settings.mask_never, settings.pin_patterns) == (("Read", "Grep", "Task"), ("a{1,3}",))


def test_yaml_values_are_taken_as_people_write_them():
    config = read(budget=False, chars_per_token=3.5, mask_never="Read", hosts="localhost:8000", probe=True)
    assert config.settings == Settings.of(budget=False, chars_per_token=3.5, mask_never=("Read",))
    assert (config.hosts, config.probe) == (("localhost:8000",), True)


@pytest.mark.parametrize(
    ("assignment", "allowed"),
    [
        ("profile=Max", "one of observe, lossless, balanced, max"),
        ("mask=maybe", "one of auto, on, off"),
        ("probe=maybe", "true"),
        ("mask_window=0", "whole number of 1 or more"),
        ("mask_window=few", "integer"),
        ("keep_alive=-1", "whole number of 0 or more"),
        ("keep_alive=true", "integer"),
        ("chars_per_token=3,5", "a number"),
        ("chars_per_token=nan", "a number"),
        ("budget_head_chars=9000", "at most budget_chars"),
        ("pin_patterns=(", "regular expressions"),
        ("hosts=two words", "such as llm.example.com"),
        ("context_pack=/no/such/folder", "a folder"),
    ],
)
def test_a_wrong_value_is_refused_with_its_option_and_what_is_allowed(assignment, allowed):
    with pytest.raises(ValueError, match=f"pxcache_{assignment.partition('=')[0]}.*{allowed}"):
        read(assignment)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [("mask_window", "few", "whole number"), ("probe", 3, "true or false"), ("hosts", [1], "list of names")],
)
def test_so_is_one_of_the_wrong_type_in_yaml(name, value, allowed):
    with pytest.raises(ValueError, match=f"pxcache_{name}.*{allowed}"):
        read(**{name: value})


def test_the_page_of_options_is_in_step_with_the_code():
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "document_options.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["current_page"](), "run scripts/document_options.py"
    assert [each.name for each in options.declarations() if f"`{each.name}`" not in page] == []
