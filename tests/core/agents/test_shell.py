from base64 import b64encode

import pytest

from pxcache_core.agents.shell import effects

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
    "bash -l -c 'cat a.py'",
    "/usr/bin/env A=1 zsh -o pipefail -ec 'cd src && cat a.py'",
    'sh -c "bash -c \'cat \\"a b.py\\"\'"',
    "powershell.exe -NoProfile -Command Get-Content -Raw a.py",
    r'"C:\Program Files\PowerShell\7\pwsh.exe" -c "& {Get-Content src\a.py | Select-Object -First 9}"',
    "pwsh -EncodedCommand " + b64encode("Get-Content a.py".encode("utf-16-le")).decode(),
    "cmd /c type a.py",
    r'C:\Windows\System32\CMD.EXE /d /s /C "type src\a.py"',
    "git log -p -3",
    "git log --patch -- a.py",
    "git log -L1,9:a.py",
    "gh pr diff 36",
    "hg diff",
]
PRINTS_ONLY = [
    "for f in *.py; do cat $f; done",
    "make && cat a.py",
    "cat a.py 2>errors.txt",
    r"find . -name '*.py' -exec cat {} \;",
    "ls | xargs head",
    "sudo -u app git log -p",
    "docker exec box sh -c 'cd /app && cat a.py'",
    "wsl.exe -e bash -lc 'cat a.py'",
    "powershell Get-Content a.py",
    "pwsh -c '$lines = Get-Content a.py; $lines[0..9]'",
    "pwsh -c \"[IO.File]::ReadAllText('a.py')\"",
    "git format-patch --stdout -1",
    "curl -sL https://example.com/pull/1.diff",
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
    "git add -p",
    "gh pr checks 36",
    "timeout 9 gh pr merge 36",
    "cmd /c del a.py",
    "bash -l -c 'make test'",
    "bash build.sh",
    "pwsh -Command 'Get-Content a.py > b.py'",
    "pwsh -EncodedCommand ?a",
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
