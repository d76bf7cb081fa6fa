# The set-up that scripts/run, scripts/test and .ci/run share. Source it with $root set to the checkout.
#
# $run_env holds pxcache as a user has it. $test_env is a layer over it that adds the development tools and the
# vendors' SDKs, because pip cannot put those SDKs and mitmproxy 11 in one environment: their pins conflict.
# PXCACHE_PYTHON=3.11 picks that version, with environments of its own, in place of the newest.

run_env="$root/.venv${PXCACHE_PYTHON:+-$PXCACHE_PYTHON}-run"
test_env="$root/.venv${PXCACHE_PYTHON:+-$PXCACHE_PYTHON}-test"

fail() {
    echo "pxcache: $*" >&2
    exit 1
}

python_candidates() {
    local folders folder
    IFS=: read -ra folders <<<"$PATH"
    for folder in "${folders[@]}" "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/*/bin; do
        printf '%s\n' "$folder"/python3 "$folder"/python3.[1-9][0-9]
    done
}

# Each candidate is started, since a name proves nothing: a pyenv shim may fail, and a build may lack modules.
newest_python() {
    local probe='
import importlib.util, sqlite3, ssl, sys, venv
version = sys.version_info
can_install = importlib.util.find_spec("ensurepip") or importlib.util.find_spec("pip")
if version >= (3, 11) and can_install and sys.argv[1] in ("", "%d.%d" % version[:2]):
    print("%d%03d%03d" % (version.releaselevel == "final", version.minor, version.micro), sys.executable)'
    python_candidates | while IFS= read -r candidate; do
        "$candidate" -c "$probe" "${PXCACHE_PYTHON:-}" </dev/null 2>/dev/null || true
    done | sort -n | tail -n 1 | cut -d ' ' -f 2-
}

# False too for an environment that was moved or copied here, whose scripts still point at the old place.
is_usable() {
    grep -qsF "$1" "$1/pyvenv.cfg" && [ -x "$1/bin/pip" ] && "$1/bin/python" -c '' 2>/dev/null
}

is_current() {
    is_usable "$1" && cmp -s "$root/pyproject.toml" "$1/installed.toml"
}

create_env() {
    local python=$1 env=$2
    "$python" -m venv --clear "$env" >/dev/null 2>&1 && return
    # Debian and Ubuntu keep ensurepip in a package that takes root to install; the system's pip can stand in.
    "$python" -m venv --clear --without-pip "$env" && "$python" -m pip --python "$env/bin/python" install --quiet pip ||
        fail "$python cannot create an environment. Install its venv module (Debian and Ubuntu: python3-venv)."
}

install_into() {
    local env=$1
    shift
    echo "pxcache: setting up ${env##*/} with $("$env/bin/python" --version)" >&2
    "$env/bin/python" -m pip install -qq --disable-pip-version-check "$@" >&2 ||
        fail "pip could not set up $env; its reason is above. PXCACHE_PYTHON=3.N picks another Python."
    cp "$root/pyproject.toml" "$env/installed.toml"
}

set_up_run_env() {
    is_current "$run_env" && return
    if ! is_usable "$run_env"; then
        local python
        python=$(newest_python)
        [ -n "$python" ] || fail "found no working Python ${PXCACHE_PYTHON:-3.11 or later} on PATH or under pyenv." \
            "It needs ssl, sqlite3, and venv or pip (Debian and Ubuntu: python3-venv)."
        rm -rf "$test_env" # it was a layer over the old environment
        create_env "$python" "$run_env"
    fi
    install_into "$run_env" --editable "$root[otel,postgres]"
}

set_up_test_env() {
    set_up_run_env
    is_current "$test_env" && return
    is_usable "$test_env" || create_env "$run_env/bin/python" "$test_env"
    "$test_env/bin/python" - "$root" "$run_env" >"$test_env/requirements.txt" <<'PYTHON'
import pathlib, sys, sysconfig, tomllib
root, run_env = sys.argv[1:]
below = sysconfig.get_path("purelib", vars={"base": run_env})
pathlib.Path(sysconfig.get_path("purelib"), "run-env.pth").write_text(f"import site; site.addsitedir({below!a})\n")
extras = tomllib.loads(pathlib.Path(root, "pyproject.toml").read_text())["project"]["optional-dependencies"]
print(*extras["dev"], *extras["sdks"], sep="\n")
PYTHON
    install_into "$test_env" --no-warn-conflicts --requirement "$test_env/requirements.txt"
}
