"""The parts of `pxcache report` on the holdout and the shadow check."""

from pxcache_addon.cli.output import print_fields, print_table, say
from pxcache_addon.reporting import holdout, shadow
from pxcache_addon.reporting.proof_tables import ProofTable, holdout_table, shadow_table
from pxcache_addon.reporting.summary import counted
from pxcache_core.prompt.jsonio import Json


def proof_json(held: holdout.HoldoutReport, checks: shadow.ShadowReport) -> Json:
    return {
        "holdout": {"conversations": held.conversations, "per_typed_turn": held.comparisons},
        "shadow": {"by_step": checks.by_step, "unchecked": dict(checks.unchecked)},
    }


def print_proof(held: holdout.HoldoutReport, checks: shadow.ShadowReport) -> None:
    for table in filter(None, (holdout_table(held), shadow_table(checks))):
        _print_table(table)
    if unchecked := checks.unchecked:
        say()
        rows = [(reason, counted(count, "request")) for reason, count in unchecked.most_common()]
        print_fields("Sampled for the shadow check, but not checked", rows)


def _print_table(table: ProofTable) -> None:
    say()
    print_table(table.title, table.headings, table.rows, left=(0, len(table.headings) - 1))
    if table.caveat:
        say(table.caveat)
