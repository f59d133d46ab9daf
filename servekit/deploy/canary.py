"""Trying a loaded version on a share of the real traffic."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import median

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.deploy.sequential import Judge, Trial, Verdict
from servekit.server.client import Client

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 30
_FEWEST_BATCHES = 130  # of the new version; no fewer can show that it is as good


def run_canary(
    client: Client, new: Archive, percent: float, seconds: float, say: Callable[[str], None]
) -> None:
    """Returns if the new version proves as good as the live one, and raises otherwise."""
    share, trials = percent / 100, list[Trial]()
    judge, began, reported = Judge(share), time.monotonic(), 0.0
    say(f"Sending {percent:g}% of {new.name}'s traffic to {new.version}, for up to {seconds:g} s")
    try:
        while not judge.verdict and (spent := time.monotonic() - began) < seconds:
            for fields in client.set_canary(new.name, new.version, share):
                trials.append(Trial.model_validate(fields))
                judge.add(trials[-1])
            if spent > reported + _REPORT_SECONDS:
                if share * len(trials) * seconds / spent < _FEWEST_BATCHES / 2:
                    break
                reported = spent
                say(f"  {sum(each.requests for each in trials):,} requests, and no verdict yet")
            time.sleep(_POLL_SECONDS)
    finally:
        with suppress(UserError):  # the front then ends it within seconds
            client.set_canary(new.name, new.version, 0)
    for line in _figures(trials):
        say(line)
    if judge.verdict is Verdict.AS_GOOD:
        say(f"Promoting {new.version}: {judge.verdict.value}.")
    elif judge.verdict:
        raise UserError(f"The canary was rolled back: {judge.verdict.value}.")
    else:
        raise UserError(_no_verdict(trials, time.monotonic() - began))


def _figures(trials: Sequence[Trial]) -> Iterator[str]:
    for name, is_new in (("live", False), ("new", True)):
        own = [each for each in trials if each.is_new == is_new]
        requests, failed = sum(each.requests for each in own), sum(each.failed for each in own)
        times = [each.seconds / each.requests for each in own if each.failed < each.requests]
        speed = f", median {1000 * median(times):,.1f} ms in a worker" if times else ""
        yield f"  {name:<5} {requests:,} requests, {failed:,} failed{speed}"


def _no_verdict(trials: Sequence[Trial], seconds: float) -> str:
    count = sum(each.is_new for each in trials)
    problem = (
        f"There was too little traffic to judge: the new version finished {count} batches in "
        f"{seconds:.0f} s, and a verdict needs about {_FEWEST_BATCHES} or more"
        if count < 2 * _FEWEST_BATCHES
        else f"The canary gave no verdict in {seconds:.0f} s, as its figures are near the limits"
    )
    return f"{problem}. Raise --canary or --canary-seconds, or deploy without --canary."
