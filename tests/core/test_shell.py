import pytest

from pxcache_core.shell import effects

PRINTS_AND_HARMLESS = [
    "wc -l a.py && sed -n 1,60p a.py",
    "cd src; LC_ALL=C /bin/cat -n a.py 2>/dev/null | head -50",
    "nl -ba a.py | sed -n '/<body>/,$p'",
    "# let's look\ncat a.py",
    "cat \\\n  Makefile",
    "bash -lc 'tail a.py'",
    "git --no-pager show HEAD:a.py",
    "grep -n '' a.py",
    "awk 'NR>=3' a.py",
]
PRINTS_ONLY = [
    "for f in *.py; do cat $f; done",
    "make && cat a.py",
    "cat a.py 2>errors.txt",
    r"find . -name '*.py' -exec cat {} \;",
    "ls | xargs head",
    "timeout 5 cat a.py",
    "uv run cat a.py",
    "< a.py cat",
    "docker exec box cat a.py",
    "ssh box 'cat a.py'",
    "python3 -c \"print(open('a.py').read())\"",
    "cat <<< x\nrm a.py",
    "ls " + "a" * 30_000,
]
HARMLESS_ONLY = ["ls -la | head", 'grep -rn "<div>" . 2>&1', "git log | tail -3", "echo 'a; rm b'", "sort a | uniq -c"]
NEITHER = [
    "pytest -q | tail -50",
    "cat > a.py <<'EOF'\ncat b.py\nit's\nEOF",
    "cat a.py >> b.py",
    "ls &> out",
    "sed -Ei s/a/b/ a.py",
    "sed -n 's/a/b/w out' a.py",
    "awk '{print > \"out\"}' a.py",
    "sort -o a.py a.py",
    "uniq a.py b.py",
    "find . -delete",
    "fd -x rm",
    'echo "$(rm a.py)"',
    "echo `rm a.py`",
    r'echo "a\"b"; rm a.py; echo "c"',
    "echo <<EOF\nx\nEOF\nrm a.py",
    "git commit -m log",
]
CASES = {
    (True, True): PRINTS_AND_HARMLESS,
    (True, False): PRINTS_ONLY,
    (False, True): HARMLESS_ONLY,
    (False, False): NEITHER,
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [pytest.param(command, expected, id=command[:40]) for expected, commands in CASES.items() for command in commands],
)
def test_whether_a_command_prints_files_and_may_be_run_again(command, expected):
    found = effects(command)
    assert (found.prints_files, found.harmless) == expected


def test_paths_are_gathered_from_every_part():
    assert effects("wc -l a.py && sh -c 'head \"src/b.rs\"'").paths == ("a.py", "src/b.rs")
