"""A made-up project for an agent to work on, the same on every run."""

import random

_THINGS = ("order", "invoice", "refund", "coupon", "parcel", "basket", "payment", "address", "receipt", "voucher")
_VERBS = ("load", "check", "price", "merge", "split", "settle", "round", "export", "cancel", "reserve")
_FIELDS = ("total", "quantity", "weight", "discount", "tax", "balance", "margin", "fee")


def source(path: str, functions: int) -> str:
    """Return the text of a Python file."""
    choose = random.Random(path)
    lines = [f'"""{path}"""', "", "from decimal import Decimal", ""]
    for number in range(functions):
        thing = choose.choice(_THINGS)
        verb = choose.choice(_VERBS)
        first, second = choose.sample(_FIELDS, 2)
        lines += [
            "",
            f"def {verb}_{thing}_{first}({thing}, limit={choose.randrange(10, 999)}):",
            f'    """{verb.title()} the {first} of one {thing}, within its {second} (rule {number})."""',
            f"    {first} = sum(line.{first} for line in {thing}.lines if line.{second} < limit)",
            f"    if {first} > {thing}.{second} * {choose.randrange(2, 9)}:",
            f'        raise ValueError(f"the {first} of {{{thing}.id}} is beyond its {second}")',
            f'    return {first}.quantize(Decimal("0.01")) - {thing}.{second}',
        ]
    return "\n".join(lines)


def run_of_tests(run: int, tests: int, failing: bool) -> str:
    """Return the output of a run of pytest. Each `run` has other details."""
    choose = random.Random(run)
    lines = [
        f"tests/test_{_THINGS[number % 10]}.py::test_{_VERBS[number // 10 % 10]}_{choose.choice(_FIELDS)}[{number}] "
        f"PASSED in {choose.random():.3f}s"
        for number in range(tests)
    ]
    if failing:
        lines.append("FAILED tests/test_refund.py::test_round_total - assert Decimal('19.98') == Decimal('19.99')")
        lines.append(f"1 failed, {tests} passed")
    else:
        lines.append(f"{tests} passed")
    return "\n".join(lines)


def handbook(rules: int) -> str:
    """Return numbered rules for a system prompt."""
    choose = random.Random(0)
    return "\n".join(
        f"{number}. Before you {choose.choice(_VERBS)} any {choose.choice(_THINGS)}, confirm its "
        f"{choose.choice(_FIELDS)} against the tests, and keep the change as small as it can be."
        for number in range(1, rules + 1)
    )
