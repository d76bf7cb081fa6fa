import pytest

from pxcache_core.rendering.terse import terse


@pytest.mark.parametrize(
    ("text", "shorter"),
    [
        ("Please read the file and write a summary.", "read file and write summary."),
        ("The tool is basically an editor.", "tool is editor."),
        ("- Do not delete the cache, and don't touch the lock.", "- Do not delete cache, and don't touch lock."),
        ('Open the file and say "close the door" to the user.', 'Open file and say "close the door" to the user.'),
        ("Run `the a command` in the shell.", "Run `the a command` in shell."),
        ("```\nthe end of the code\n```\nRead the rest of it.", "```\nthe end of the code\n```\nRead rest of it."),
        ("Por favor, leia o arquivo e não apague os dados.", "leia arquivo e não apague dados."),
        (
            "Read the file to check.\r\nStop the run if it fails.\r\n",
            "Read file to check.\r\nStop run if it fails.\r\n",
        ),
    ],
)
def test_drops_articles_fillers_and_politeness(text, shorter):
    assert terse(text) == shorter


@pytest.mark.parametrize(
    "text",
    [
        "It is not simply wrong, and it isn't really done.",
        "There are a few errors and a little time, once a day.",
        "If a is larger, use Plan A instead and swap a and b.",
        "It is in The Hague.",
        "Use just this one, only if you must.",
        "Não o apague, pois é o que vai a Lisboa com um arquivo para o fazer.",
        "Use it as input.",
        "| the name | the use of it |",
        "name      the use of it",
        "> the words of the author",
        'He said "stop\nall of the work and\nthe rest" twice.',
        "Say 'open the door' and “shut the door”.",
        "    the = code in the block",
        "  12\t# the comment in the file",
        "for a in items: print(a)",
        "````\n```\nthe inner part of the fence\n```\n````",
        "~~~\nthe fence that is never closed",
        "Il a mangé an pomme.",
    ],
)
def test_keeps_meaning_code_tables_and_quotes(text):
    assert terse(text) == text


@pytest.mark.parametrize("unit", [" ", "'", "`", "o ", "; ", "1"])
def test_a_long_run_of_anything_passes(unit):
    text = "x" + unit * 100_000
    assert terse(text) == text


@pytest.mark.parametrize("start", ["# ", "  # ", "/* ", " * ", "-- ", "description: ", "  - name: ", "12: "])
def test_comments_and_settings_are_code(start):
    assert terse("Run the tests in the tree") == "Run tests in tree"
    assert terse(f"{start}Run the tests in the tree") == f"{start}Run the tests in the tree"
