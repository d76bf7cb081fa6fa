from pxcache_addon.reporting.figures import Amount
from pxcache_addon.reporting.unused_tools import Unused, unused_tools

SENT = {
    "Bash": 100,
    "Todo": 50,
    "mcp__git_hub__pr": 300,
    "mcp__git_hub__issue": 200,
    "mcp__db__get": 150,
    "mcp__db__put": 200,
}


def test_a_server_stands_for_its_tools_only_if_none_was_called():
    assert unused_tools([(SENT, Amount(10, usd=2.0))], {"Bash", "mcp__db__get"}) == [  # $2 for 1,000 tokens
        Unused("git_hub", True, ["mcp__git_hub__issue", "mcp__git_hub__pr"], 500, 10, 1.0),
        Unused("mcp__db__put", False, ["mcp__db__put"], 200, 10, 0.4),
        Unused("Todo", False, ["Todo"], 50, 10, 0.1),
    ]


def test_a_call_under_any_list_of_tools_counts_and_costs_add_up():
    lists = [({"a": 10, "b": 30}, Amount(3, usd=4.0)), ({"a": 10, "b": 10, "once": 20}, Amount(1, usd=2.0))]
    assert unused_tools(lists, {"a"}) == [Unused("b", False, ["b"], 25, 4, 3.0 + 0.5)]


def test_without_a_price_the_tokens_are_still_told():
    lists = [({"mcp_db_get": 10}, Amount(5, usd=None))]
    assert unused_tools(lists, set()) == [Unused("db", True, ["mcp_db_get"], 10, 5, None)]
