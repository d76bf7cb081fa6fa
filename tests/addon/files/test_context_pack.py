import os

import pytest

from pxcache_addon.files.context_pack import build_pack
from pxcache_addon.files.reading import UnreadableFile


def workspace(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def test_a_small_workspace(tmp_path):
    files = {
        "src/b.py": "",
        "src/a.py": "",
        "README.md": "# Shop\r\nSells tea.\r\n".encode("utf-16"),
        "pyproject.toml": 'name = "shop"\ntoken = "hunter2"\n',
        ".env": "",
        "src/server.PEM": "",
        ".git/HEAD": "",
    }
    assert build_pack(workspace(tmp_path / "shop", files)) == (
        "Summary of the workspace shop, as it was when this conversation began.\n"
        "\n--- Tree ---\n./: src/, README.md, pyproject.toml\nsrc/: a.py, b.py\n"
        '\n--- pyproject.toml ---\nname = "shop"\ntoken = [redacted]\n'
        "\n--- README.md ---\n# Shop\nSells tea.\n"
    )


def test_ignore_rules_nest_and_come_from_above(tmp_path):
    hidden = ["hidden.log", "build/hidden", "lib/hidden.txt", "hidden.local"]
    shown = ["lib/kept.log", "lib/deep/hidden.txt.md", "lib/build", "notes.txt"]
    rules = {
        ".git/info/exclude": "*.local",
        ".gitignore": b"# caf\xe9\r\n*.log\r\n!\r\nbuild/\r\n",
        "app/.gitignore": "Makefile",
        "app/lib/.gitignore": "\ufeff!kept.log\n/*.txt",
        "app/Makefile": "private target",
    }
    pack = build_pack(workspace(tmp_path, rules | {f"app/{name}": "" for name in hidden + shown}) / "app")
    assert pack.split("--- Tree ---\n")[1].splitlines() == [
        "./: lib/, .gitignore, notes.txt",
        "lib/: deep/, .gitignore, build, kept.log",
        "lib/deep/: hidden.txt.md",
    ]


def test_files_in_other_encodings_keep_their_rules_and_their_text(tmp_path):
    files = {".gitignore": "*.log".encode("utf-16"), "a.log": "", "README": b"Caf\xe9 menu", "Makefile": b"\1\2\3\0\4"}
    pack = build_pack(workspace(tmp_path, files))
    assert pack.endswith("./: .gitignore, Makefile, README\n\n--- README ---\nCaf\ufffd menu\n")


def test_the_users_own_ignore_rules_hold_in_a_repository(tmp_path, monkeypatch):
    workspace(tmp_path, {"config/git/ignore": "*.mine", "app/.git/HEAD": "", "app/a.py": "", "app/notes.mine": ""})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    assert build_pack(tmp_path / "app").endswith("--- Tree ---\n./: a.py\n")


@pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and free-form names")
def test_links_and_pipes_are_left_out_and_odd_names_escaped(tmp_path):
    root = workspace(tmp_path, {"outside/private": "private", "app/two\nlines": ""}) / "app"
    (root / "README.md").symlink_to(tmp_path / "outside/private")
    (root / "linked").symlink_to(tmp_path / "outside")
    os.mkfifo(root / "Makefile")
    assert build_pack(root).endswith("--- Tree ---\n./: 'two\\nlines'\n")


def test_size_is_bounded_and_every_part_gets_room(tmp_path):
    files = {f"package{n}/module{m}.py": "" for n in range(45) for m in range(10)}
    workspace(tmp_path, files | {"README.md": "Some words.\n" * 50_000, "package.json": "[1, 2] " * 2000})
    for max_chars in (0, 50, 120, 200, 1000, 12_000):
        assert len(build_pack(tmp_path, max_chars)) <= max_chars
    pack = build_pack(tmp_path, 3000)
    assert "(7 more)" in pack
    assert "[1, 2]" in pack
    assert pack.endswith("Some words.\n[...]\n")


def test_a_huge_folder_is_not_listed(tmp_path):
    assert "data/: (over 2000 entries)\n" in build_pack(workspace(tmp_path, {f"data/{n}": "" for n in range(2001)}))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UnreadableFile, match="absent: cannot be read as a folder"):
        build_pack(tmp_path / "absent")
