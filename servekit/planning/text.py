"""Describing a plan in words, for both the terminal and the report."""

from collections.abc import Iterator, Sequence

from servekit.bench.load.plan import counted
from servekit.bench.report.text import bounds, number, outcome_of, target_of
from servekit.common.terminal import table
from servekit.planning.result import FleetPlan, PlannedMachine, Proof, Share
from servekit.planning.simulation import MOST_HEADROOM
from servekit.runtime.messages import listed

PROOF_COLUMNS = ("model", "verdict", "requests/s", "target", "predicted p99", "measured p99")
_MACHINE_COLUMNS = ("machine", "busiest models", "models", "CPU", "memory", "headroom")
_ROWS_PRINTED = 12


def answer(plan: FleetPlan) -> str:
    count = plan.model_count
    need = f"{counted(count, 'model')} need{'s' if count == 1 else ''}"
    spare = f" and {plan.spare} spare" if plan.spare else ""
    alone = f"; one each would take {plan.one_each}" if count > 1 else ""
    label = ", by extrapolation" if plan.is_extrapolated else ""
    return f"{need} {counted(len(plan.machines), 'machine')}{spare}{label}{alone}."


def details(plan: FleetPlan) -> Iterator[str]:
    yield (
        f"A machine has {counted(plan.cores, 'core')} of {plan.hardware.cpu}, with --memory "
        f"{plan.memory_mib}M. The plan leaves room for {plan.growth - 1:.0%} more traffic."
    )
    yield (
        f"The lower bound for these targets is {counted(plan.lower_bound, 'machine')}. With no "
        f"targets it would be {plan.resource_bound}."
    )
    if plan.calibration.value:
        yield (
            f"Under real load, the costs were {plan.calibration.describe('.2f')} times the "
            "profiles'. The plan allows for the upper bound."
        )
    if plan.price:
        own, alone = plan.monthly_cost(len(plan.machines)), plan.monthly_cost(plan.one_each)
        yield f"At {plan.price:g} a machine-hour, a month costs {own:,.0f}, against {alone:,.0f}."


def proof_verdict(plan: FleetPlan, proof: Proof) -> tuple[str, str]:
    """A sentence, and the verdict that it states."""
    if proof.slowdown:
        is_last = proof is plan.proofs[-1]
        return (
            f"In a plan of {counted(proof.planned_machines, 'machine')}, the tightest MISSED the "
            f"target of {listed(proof.missed)} under real load. Its models' costs were raised by "
            f"{proof.slowdown - 1:.0%}, and the plan was corrected."
            + (" The corrected plan is not proved." if is_last else "")
        ), "missed" if is_last else "can't tell"
    unsure = [name for name, each in proof.models.items() if not each.goal.met]
    if not unsure:
        return "Under real load, the tightest machine met every target.", "met"
    return (
        f"Under real load, the tightest machine missed no target, but the runs were too short to "
        f"tell for {listed(unsure)}. Raise --duration."
    ), "can't tell"


def proof_rows(proof: Proof) -> list[tuple[str, ...]]:
    in_order = sorted(proof.models, key=lambda name: name not in proof.missed)
    return [
        (
            name,
            outcome_of(each.goal),
            number(each.rate),
            target_of(each.goal),
            p99(each.predicted_p99_ms),
            number(each.p99_ms.value) + (f" ({bounds(each.p99_ms)})" if each.p99_ms.high else ""),
        )
        for name, each in ((name, proof.models[name]) for name in in_order)
    ]


def proof_cores(proof: Proof) -> str:
    return (
        f"Busy cores, with the load generator's: {proof.predicted_busy_cores:.2f} predicted, and "
        f"{number(proof.busy_cores)} measured."
    )


def p99(milliseconds: float | None) -> str:
    return "overloaded" if milliseconds is None else number(milliseconds)


def headroom(machine: PlannedMachine) -> str:
    if machine.headroom > 0.9 * MOST_HEADROOM:
        return "over 90"
    low, high = machine.headroom_low, machine.headroom_high
    return f"{machine.headroom:.2f}" + (f" ({low:.2f} to {high:.2f})" if low and high else "")


def memory(plan: FleetPlan, machine: PlannedMachine) -> str:
    if machine.wakes_per_second or machine.awake_mib > plan.memory_mib:
        return f"full, {machine.wakes_per_second:.2g} wakes/s"
    return f"{machine.awake_mib / plan.memory_mib:.0%}"


def margin(share: Share) -> float | None:
    """The share of its target that a model's predicted p99 leaves unused."""
    return 1 - share.p99_ms / share.target_ms if share.p99_ms and share.target_ms else None


def lines(plan: FleetPlan) -> Iterator[str]:
    yield from details(plan)
    rows = [
        (
            str(place),
            ", ".join(list(each.models)[:2]),
            str(len(each.models)),
            f"{each.busy_cores / plan.cores:.0%}",
            memory(plan, each),
            headroom(each),
        )
        for place, each in enumerate(plan.machines, 1)
    ]
    yield from _short_table(_MACHINE_COLUMNS, rows)
    for proof in plan.proofs:
        yield proof_verdict(plan, proof)[0]
        yield from _short_table(PROOF_COLUMNS, proof_rows(proof))
        yield proof_cores(proof)


def _short_table(columns: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    yield from table([columns, *rows[:_ROWS_PRINTED]], left=2)
    if len(rows) > _ROWS_PRINTED:
        yield f"and {len(rows) - _ROWS_PRINTED:,} more, in the report"
