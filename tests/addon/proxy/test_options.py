import pytest
from mitmproxy.optmanager import OptManager

from pxcache_addon.proxy import options
from pxcache_core.costs.budget import Caps
from pxcache_core.steps.settings import PROFILES, Settings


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


def test_a_number_only_lowers_the_cap_on_a_pause():
    assert read("keep_alive_pause_usd=0.5", keep_alive_day_usd=3).renewal_limit == Caps(20, 0.5, 500, 3)
    assert read("keep_alive=0").renewal_limit is None
    assert read("profile=observe", "keep_alive=3").renewal_limit is None
    assert read("keep_alive=3").renewal_limit == Caps(3, 2, 500, 20)
    assert read("keep_alive=30").renewal_limit == Caps(20, 2, 500, 20)


def test_lists_split_at_commas_except_patterns():
    settings = read("mask_never=Read, Grep", "mask_never=Task", "pin_patterns=a{1,3}").settings
    assert (settings.value("mask_never"), settings.value("pin_patterns")) == (("Read", "Grep", "Task"), ("a{1,3}",))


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
        ("keep_alive_day_usd=-1", "a number of 0 or more"),
        ("keep_alive_pause_usd=nan", "a number of 0 or more"),
        ("keep_alive_pause_usd=much", "a number"),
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


def test_a_tenant_has_its_own_profile_under_the_options_that_were_set():
    config = read("tenant_header=X-Tenant", "tenant_profiles=alice=max, ci = observe", "collapse=off")
    assert config.of_tenant("alice").settings == Settings.of("max", collapse=False)
    assert config.of_tenant("bob").settings == Settings.of("balanced", collapse=False)
    assert (config.of_tenant("ci").renewal_limit, config.of_tenant("bob").renewal_limit) == (None, config.renewal_limit)


@pytest.mark.parametrize(
    ("front_ends", "believed"), [([], ["127.0.0.1", "::1"]), (["10.0.0.0/24"], ["10.0.0.9", "::ffff:10.0.0.9"])]
)
def test_which_peers_are_front_ends(front_ends, believed):
    peers = ["127.0.0.1", "::1", "10.0.0.9", "::ffff:10.0.0.9", "10.0.1.9"]
    assert list(filter(read("tenant_header=X-Tenant", front_ends=front_ends).is_front_end, peers)) == believed
    assert not any(map(read(front_ends=front_ends).is_front_end, peers))


@pytest.mark.parametrize(
    "assignment",
    [
        *("tenant_header=X Tenant", "tenant_header=Authorization", "front_ends=nginx", "relay_hosts=a b"),
        *("tenant_profiles=alice", "tenant_profiles==max", "tenant_profiles=alice=most"),
        "tenant_context_packs=alice=/no/such/folder",
    ],
)
def test_a_bad_option_for_tenants_is_named(assignment):
    with pytest.raises(ValueError, match=f"^pxcache_{assignment.partition('=')[0]} must "):
        read(assignment, **{} if "header" in assignment else {"tenant_header": "X-Tenant"})
