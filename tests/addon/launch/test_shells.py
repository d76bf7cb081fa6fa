import json
import shutil
import subprocess
import sys

import pytest

from pxcache_addon.launch.shells import SHELLS, usual_shell

AWKWARD = "/home/user's home/\u2019s \"$HOME\" `id` (a) \\' \\\\ é;\n*\\"


@pytest.mark.parametrize(("name", "program"), [("sh", "sh"), ("sh", "bash"), ("fish", "fish"), ("powershell", "pwsh")])
def test_the_shell_reads_back_any_value(name, program, tmp_path):
    if not (path := shutil.which(program)):
        pytest.skip(f"{program} is not installed")
    shell, show = SHELLS[name], tmp_path / "show.py"
    show.write_text("import json, os; print(json.dumps([os.environ['ONE'], os.environ['TWO']]))")
    script = tmp_path / "script.ps1"
    call = f"{'& ' * (name == 'powershell')}{shell.quote(sys.executable)} {shell.quote(str(show))}"
    script.write_text("\n".join([shell.set("ONE", AWKWARD), shell.copy("TWO", "ONE"), call]), encoding="utf-8")
    assert json.loads(subprocess.check_output([path, script])) == [AWKWARD, AWKWARD]


@pytest.mark.parametrize(
    ("name", "line"),
    [("fish", r"set -gx A 'C:\\it\'s'"), ("powershell", r"$env:A = 'C:\it''s'")],
)
def test_quotes_are_spelled_in_each_shells_way(name, line):
    assert SHELLS[name].set("A", r"C:\it's") == line


@pytest.mark.parametrize(("path", "name"), [("/bin/zsh", "sh"), ("/usr/bin/fish", "fish"), ("/opt/pwsh", "powershell")])
def test_the_shell_is_judged_from_its_variable(path, name):
    assert usual_shell({"SHELL": path}) == name
