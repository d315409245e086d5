"""`trtstack doctor --self-test`."""

import json
import math
import time

import click

from trtstack import _executor


def run_self_test(as_json: bool) -> bool:
    """Returns whether every operation passed."""
    start = time.monotonic()
    test = _executor.SelfTest()
    if not as_json:
        click.echo(f"Comparing {len(test)} operations on {test.card()} with the CPU's")
    outcomes = []
    for index in range(len(test)):
        outcome = test.run(index)
        outcomes.append(outcome)
        if not as_json:
            verdict = "FAILED" if outcome["fault"] else "ok"
            click.echo(f"{verdict:6}  {outcome['error']:7.1e}  {outcome['name']}")
        if not outcome["ran_to_end"]:  # a fault stays with the process
            break
    failures = [outcome for outcome in outcomes if outcome["fault"]]
    if as_json:
        # JSON has no infinity.
        shown = [o | {"error": o["error"] if math.isfinite(o["error"]) else None} for o in outcomes]
        click.echo(json.dumps({"card": test.card(), "passed": not failures, "operations": shown}))
        return not failures
    for failure in failures:
        click.echo(f"\n{failure['name']}\n  {failure['fault']}")
    passed = len(outcomes) - len(failures)
    click.echo(f"\n{passed} of {len(test)} passed, in {time.monotonic() - start:.0f} s")
    return not failures
