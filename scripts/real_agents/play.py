"""The project that the agents work on, and what the scripted model says about it."""

import itertools
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pxcache_addon.demo import Call, Reply, workspace
from tests.fakes.work import log, recall_ids

from .agents import Agent, Use

PROMPTS = ("Refunds are a cent short. Find out why and fix it.", "Check the fix once more, and the other modules.")
OLD_LINE, NEW_LINE = "from decimal import Decimal", "from decimal import ROUND_HALF_UP, Decimal"

_MODULES = {"refunds": 55, "prices": 45, "orders": 40, "parcels": 50, "coupons": 35, "baskets": 40, "taxes": 30}
_ROUTING = '{"complexity_reasoning": "A small fix.", "complexity_score": 20}'
_TEST_RUNS = 4
_TESTS = 330
_FIRST_RUN_IN_DIGEST = re.compile(r"^([0-9a-f]{12}) .*sh test\.sh 0\b", re.MULTILINE)
_SEARCHED = ("margin", "weight", "discount", "balance", "quantity", "fee", "invoice", "voucher")


def edited_file(project: Path) -> Path:
    return project / "shop" / "refunds.py"


def create_project(project: Path, jobs: int) -> None:
    (project / "shop").mkdir(parents=True)
    for name, functions in _MODULES.items():
        (project / "shop" / f"{name}.py").write_text(workspace.source(name, functions) + "\n")
    for run in range(_TEST_RUNS):
        (project / f".run-{run}").write_text(workspace.run_of_tests(run, _TESTS, failing=run == 0) + "\n")
    for job in range(jobs):
        (project / f".run-job{job}").write_text(log(job, 80) + "\n")
    (project / "test.sh").write_text('cat ".run-$1"\n')


Line = Reply | Callable[[Any], Reply]  # a reply, or what makes one from the provider's exchange


class Model:
    """Gives each thread its next line. `threads` notes whose each request was, and `faults` what a recall got wrong."""

    def __init__(self, agent: Agent, project: Path) -> None:
        self._agent, self._project, self._numbers = agent, project, itertools.count(1)
        self.threads: dict[int, str] = {}  # by the id of the provider's exchange
        self.prompts = PROMPTS if agent.resumes else PROMPTS[:1]
        self.faults: list[str] = []
        self.recalled: list[str] = []  # the ids that it asked for
        self.lines: dict[str, deque[Line]] = {
            "main": deque(self._main()),
            "sub": deque(self._sub() if agent.delegate("") else []),
        }

    def __call__(self, exchange: Any) -> Reply:
        if not any(block.kind == "tool" for block in exchange.blocks):
            return Reply(_ROUTING if "complexity_score" in str(exchange.body) else "Refund rounding")  # or a title
        if exchange.body.get("max_tokens") == 1:  # The agent is keeping its cache warm.
            return Reply("Yes")
        thread = "sub" if self._agent.is_sub_agent(exchange.headers, exchange.body) else "main"
        self.threads[id(exchange)] = thread
        line = self.lines[thread].popleft() if self.lines[thread] else Reply("There is nothing more to do.")
        return line(exchange) if callable(line) else line

    def _main(self) -> list[Line]:
        agent = self._agent
        return [
            self._test(0),
            self._read("refunds"),
            self._read("prices", "orders"),
            self._read("refunds"),
            self._calls(agent.edit(edited_file(self._project), OLD_LINE, NEW_LINE)),
            self._read("refunds"),
            self._test(1),
            *map(self._calls, agent.delegate("Review shop/parcels.py for the same fault.")),
            self._read("parcels"),
            self._read("prices"),
            self._read("coupons", "baskets"),
            self._test(2),
            *[Reply("Refunds now round half up.", thinking="The tests pass.")] * agent.resumes,
            # Resumed from here, if the agent can.
            *self._recall_first_log(then=self._read("refunds")),
            self._read("taxes"),
            *(self._calls(agent.shell(f"grep -n -m 12 {word} shop/taxes.py")) for word in _SEARCHED),
            *(self._calls(agent.shell(f"sh test.sh job{job}")) for job in range(agent.jobs)),
            self._test(3),
            self._read("orders"),
            self._read("taxes"),
            Reply("The fix holds, and no other module needs it."),
        ]

    def _recall_first_log(self, then: Reply) -> Iterator[Line]:
        """Yield a turn that recalls the first test run by its note or digest, and one that checks what came back."""

        def ask(exchange: Any) -> Reply:
            folded = _FIRST_RUN_IN_DIGEST.findall("\n".join(block.text for block in exchange.blocks))
            self.recalled = (folded or recall_ids(exchange.results[0]))[:1]
            command = f"echo pxcache recall {self.recalled[0]}" if self.recalled else "echo nothing is hidden"
            return self._calls(self._agent.shell(command))

        def check(exchange: Any) -> Reply:
            lines = workspace.run_of_tests(0, _TESTS, failing=True).split("\n")
            if self.recalled and not all(line in exchange.results[-1] for line in lines):
                self.faults.append(f"the recall did not return the whole log: {exchange.results[-1][:200]!r}")
            return then

        yield ask
        yield check

    def _sub(self) -> list[Reply]:
        answer = "shop/parcels.py is sound."
        ending = self._agent.report_back(answer)
        reads = [self._read(name) for name in ("parcels", "refunds", "parcels")]
        return [*reads, self._calls(ending) if ending else Reply(answer)]

    def _read(self, *names: str) -> Reply:
        return self._calls(*(self._agent.read(self._project / "shop" / f"{name}.py") for name in names))

    def _test(self, run: int) -> Reply:
        return self._calls(self._agent.shell(f"sh test.sh {run}"))

    def _calls(self, *uses: Use) -> Reply:
        calls = tuple(Call(f"call_{secrets.token_hex(12)}_{next(self._numbers):04}", *use) for use in uses)
        return Reply(calls=calls, thinking=f"Next comes {calls[0].name}, as step {calls[0].id[-2:]}.")
