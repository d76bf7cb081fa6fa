"""Run shadow checks end to end against a real llama.cpp server, and print the report. Exits with 1 if one fails."""

import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from check_llama_cpp import ADDON, LOOPBACK, PATHS, PATIENCE_S, arguments, prose, request, serving, wait_for

from pxcache_addon.storage.event_log import read_events
from pxcache_core.diagnostics.event import Shadow

SHORT_BUDGET = ("budget=true", "budget_chars=700", "budget_head_chars=200", "budget_tail_chars=200")
OPTIONS = ("shadow_percent=100", "keep_alive=0", *SHORT_BUDGET)


def check(proxy: int, folder: Path, wire_format: str) -> Shadow:
    """Send a conversation whose last result is cut, and wait for its check."""
    output = "\n".join(f"test {number} passed: {prose(wire_format, 3)}" for number in range(50))
    texts = ["Answer briefly.", "Run the tests.", "```bash\n./test\n```", f"<returncode>0</returncode>\n{output}"]
    limit = "max_output_tokens" if wire_format == "responses" else "max_tokens"
    body = json.dumps(request(wire_format, texts) | {limit: 8, "temperature": 0}).encode()
    headers = {"content-type": "application/json", "authorization": "Bearer local"}
    logged = len(list(read_events(folder)))
    sent = urllib.request.Request(f"http://{LOOPBACK}:{proxy}{PATHS[wire_format]}", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sent, timeout=PATIENCE_S).close()
    return wait_for(lambda: [e.shadow for e in list(read_events(folder))[logged:] if e.shadow], "a shadow check")[0]


def main() -> int:
    args = arguments(__doc__, "a GGUF chat model")
    llama = [args.server, "--model", args.model, "--threads", 1, "--parallel", 1, "--ctx-size", 2048]
    with serving([*llama, "--host", LOOPBACK, "--port"]) as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "models.toml").write_text("[models.local]\nprice = 1\n")
        command = [args.mitmdump, "-s", ADDON, "--mode", f"reverse:http://{LOOPBACK}:{server}"]
        command += [f"--set=confdir={folder}", *(f"--set=pxcache_{option}" for option in (f"dir={folder}", *OPTIONS))]
        with serving([*command, "--listen-host", LOOPBACK, "--listen-port"]) as proxy:
            checks = {name: check(proxy, Path(folder), name) for name in PATHS}
        for name, result in checks.items():
            print(f"{name:10} {result}", flush=True)
        report = [sys.executable, "-m", "pxcache_addon.cli", "report", "--dir", folder, "--by", "model"]
        subprocess.run(report, check=True)
    return int(any(result.unchecked for result in checks.values()))


if __name__ == "__main__":
    sys.exit(main())
