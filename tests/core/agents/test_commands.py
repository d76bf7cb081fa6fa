import pytest

from pxcache_core.agents import commands


@pytest.mark.parametrize(
    "command",
    [
        *("pytest -v", "python -m pytest tests/ 2>&1 | tail -500", "cd api && npm test", "npm ci", "yarn", "make"),
        *("cargo build --release", "go test ./...", "uv sync", "sudo apt-get install -y gcc", "./run_tests.sh"),
        *("bash -lc 'CI=1 npx jest'", "sh test.sh 0", "./gradlew assemble", "gh run view 7 --log", "mise run lint-fix"),
        "source .venv/bin/activate && pip install -e . && pytest",
    ],
)
def test_commands_that_make_a_log(command):
    assert commands.makes_log(command)


@pytest.mark.parametrize(
    "command",
    [
        *("pytest -v | grep PASSED", "pytest -v | sed -n 100,400p", "sudo grep -r PASSED tests", "rg ok build.log"),
        *("gh issue view 12", "gh pr view fix-build", "curl https://example.com/build/7", "git log --oneline test"),
        *("psql -c 'select * from tests'", "docker exec db psql -c 'select * from test'", "cd tests && ./dump"),
        *("node export.js --env test", "docker logs test-runner", "python manage.py fetch", "python show.py test.log"),
        *("python report.py", "npm ls", "pip list", "pytest; gh issue view 3", "echo test", ""),
    ],
)
def test_commands_that_may_print_what_the_agent_wants(command):
    assert not commands.makes_log(command)


@pytest.mark.parametrize(
    ("command", "patterns"),
    [
        ("grep -rn 'api key' dist", ["api key"]),
        ("rg -n -C 3 -g '*.js' token src", ["token"]),
        ("grep -rnC 2 token .", ["token"]),
        ("rg --type-not js token src", ["js", "token"]),
        ("ugrep --regexp=token src", ["token"]),
        ("Select-String -Path a.js token", ["token"]),
        ("git grep -e one -e two -- src", ["one", "two"]),
        ("find . -name '*.js' | xargs grep -- -flag", ["-flag"]),
        ("bash -c 'cat a.js | grep first | grep -v second'", ["first", "second"]),
        ("awk '/start/,/end/' a.log", ["start", "end"]),
        ("sed -n 1,50p src/a/b.py", []),
        ("pytest", []),
    ],
)
def test_what_a_command_looks_for(command, patterns):
    assert commands.search_patterns(command) == patterns


@pytest.mark.parametrize(
    ("command", "ids"),
    [
        ("echo pxcache recall ab12", ["ab12"]),
        ('echo "pxcache recall AB12" 2>&1 | head -50', ["ab12"]),
        ("cd src && echo pxcache recall a b; echo 'pxcache recall c'", ["a", "b", "c"]),
        ("bash -lc 'echo pxcache recall ab12:2'", ["ab12:2"]),
        ("pxcache recall ab12", ["ab12"]),
        ("echo 'pxcache recall is broken'", []),
        ("echo pxcache recall ab12 >> notes.md", []),
        ("grep 'pxcache recall ab12' notes.md", []),
        ("cat > a.sh <<EOF\necho pxcache recall ab12\nEOF", []),
        ("git commit -m 'Explain echo pxcache recall ab12'", []),
    ],
)
def test_which_ids_a_command_recalls(command, ids):
    assert commands.recalled_ids(command) == ids
