"""The steps of `servekit plan`: profile, place, prove and correct, and save."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from servekit.bench.commands import Benchmark
from servekit.bench.load.plan import counted
from servekit.bench.load.traffic_file import Demand
from servekit.bench.report.folder import REPORT_FILE, make_folder, set_aside
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.hardware import this_machine
from servekit.common.intervals import Interval
from servekit.common.memory import MIB, machine_bytes
from servekit.common.project import Project
from servekit.planning import overlays, report
from servekit.planning.calibration import calibrate
from servekit.planning.other_load import USUAL_LIMIT, OtherLoad
from servekit.planning.profiles import Profiles, find_archives
from servekit.planning.proof import Prover
from servekit.planning.result import PLAN_FILE, FleetPlan, PlannedMachine, Proof, Share
from servekit.planning.search import place, resource_bound
from servekit.planning.simulation import Simulator, milliseconds, simulating
from servekit.planning.workload import Machine, Model, Rates, slowed
from servekit.runtime.cores import available_cores
from servekit.runtime.messages import listed

_MOST_PROOFS = 3
_PROGRESS_SECONDS = 15
_UNCALIBRATED = Interval()
_NOT_CALIBRATED = (
    "The plan is not calibrated, so its headroom has no interval. No model got enough replies for "
    "a p99, or the load was too high. Raise --calibrate, or use --prove."
)


@dataclass(frozen=True)
class Planner:
    budget: int  # each server's --memory, in bytes
    cores: int
    growth: float = 1.0  # as a factor
    spare: int = 0
    price: float | None = None
    other_load: float = USUAL_LIMIT
    calibration_seconds: float = 0

    def run(
        self,
        project: Project,
        demands: Sequence[Demand],
        benchmark: Benchmark,
        proves: bool,
        out: Path | None,
        on_step: Callable[[str], None],
    ) -> tuple[FleetPlan, Path]:
        """A plan that is proved is corrected until a proof passes."""
        is_this_machine = self.cores == available_cores() and self.budget <= machine_bytes()
        if proves and not is_this_machine:
            raise UserError(
                f"--prove loads this machine, which has {available_cores()} cores and "
                f"{machine_bytes() // MIB:,} MiB. Run it on the kind of machine that you plan for."
            )
        warnings: list[str] = []
        archives = find_archives(project, demands, warnings.append)
        profiles = Profiles(project, other_load := OtherLoad(self.other_load, on_step))
        folder = make_folder(out, "plan")
        models = [profiles.model(each, archives[each.model]) for each in demands]
        if unnamed := [each.model for each in demands if not each.images]:
            warnings.append(
                f"{listed(unnamed)} got only the sample images, and speed depends on the images. "
                "Name your own in the column `images`, or with --images."
            )
        proofs: list[Proof] = []
        with simulating(self.machine(models)) as simulator:
            by_model = {each.model: each for each in demands}
            prover, costs = Prover(project, archives, by_model, simulator, other_load), Interval()
            simulator.on_run = _progress(on_step)
            on_step(f"Placing {counted(len(models), 'model')}")
            plan, machines = self.plan(models, simulator)
            if is_this_machine and self.calibration_seconds and any(machines[0].values()):
                on_step(f"Calibrating on the tightest of {counted(len(machines), 'machine')}")
                short = replace(
                    benchmark, runs=1, seconds=self.calibration_seconds, out=folder / "calibration"
                )
                costs = calibrate(machines[0], simulator, lambda e: prover.measure(e, short))
                if costs.value:
                    plan, machines = self.plan(models, simulator, costs)
                else:
                    warnings.append(_NOT_CALIBRATED)
            while proves and len(proofs) < _MOST_PROOFS:
                on_step(f"Proving the tightest of {len(machines)} machines")
                own = replace(benchmark, out=folder / f"proof-{len(proofs) + 1}")
                proofs.append(proof := prover.prove(machines[0], own, len(machines)))
                if not proof.slowdown:
                    break
                names = {each.name for each in machines[0]}
                slow = {each.profile for each in models if each.name in names}
                models = [m.slowed(proof.slowdown) if m.profile in slow else m for m in models]
                plan, machines = self.plan(models, simulator, costs)
        plan.proofs, plan.warnings = proofs, warnings + plan.warnings
        set_aside(folder, PLAN_FILE, REPORT_FILE, overlays.FOLDER)
        replace_file(folder / PLAN_FILE, plan.model_dump_json(indent=2).encode())
        replace_file(folder / REPORT_FILE, report.render(plan).encode())
        overlays.write(plan, project, folder / overlays.FOLDER)
        return plan, folder

    def machine(self, models: Sequence[Model]) -> Machine:
        return Machine(self.cores, self.budget, max(each.profile.base_bytes for each in models))

    def plan(
        self, models: Sequence[Model], simulator: Simulator, costs: Interval = _UNCALIBRATED
    ) -> tuple[FleetPlan, list[Rates]]:
        """Returns the plan, and its machines' rates in the same order. `costs` calibrates it."""
        likely, worst = costs.value or 1, costs.high or 1
        placed = place([each.slowed(worst) for each in models], simulator, self.growth)
        targets = {each.name: each.p99_ms for each in models}
        machines = [slowed(each, likely / worst) for each in placed.machines]
        pairs = [(self._describe(each, targets, simulator, costs), each) for each in machines]
        pairs.sort(key=lambda pair: pair[0].headroom)
        plan = FleetPlan(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            hardware=this_machine(),
            cores=self.cores,
            memory_mib=self.budget // MIB,
            growth=self.growth,
            spare=self.spare,
            price=self.price,
            machines=[machine for machine, _ in pairs],
            lower_bound=placed.lower_bound,
            resource_bound=resource_bound(models, simulator.machine, self.growth),
            one_each=placed.one_each,
            impossible=placed.impossible,
            calibration=costs,
        )
        if plan.is_extrapolated:
            plan.warnings.append(
                f"This plan is an extrapolation to {self.cores} cores from profiles on "
                f"{plan.hardware}. Plan again on the real machine before you rely on it."
            )
        if plan.hardware.gpus:
            plan.warnings.append(
                "The planner simulates cores and main memory alone, so it can't tell when models "
                "overload a GPU or its memory. Check the plan with --prove."
            )
        return plan, [rates for _, rates in pairs]

    def _describe(
        self, rates: Rates, targets: dict[str, float | None], simulator: Simulator, costs: Interval
    ) -> PlannedMachine:
        outcome, machine = simulator.run(rates), simulator.machine
        held = sum(model.awake_bytes(rate, machine) for model, rate in rates.items())
        cores = {model: rate * model.profile.cpu_seconds for model, rate in rates.items()}

        def headroom(factor: float | None) -> float | None:
            if not (factor and costs.value):
                return None
            own = slowed(rates, factor / costs.value)
            return round(simulator.headroom(own, at_least=self.growth), 2)

        return PlannedMachine(
            headroom_low=headroom(costs.high),
            headroom_high=headroom(costs.low),
            models={
                model.name: Share(
                    rate=float(f"{rates[model]:.6g}"),
                    p99_ms=milliseconds(outcome.p99[model]),
                    target_ms=targets[model.name],
                    cores=round(cores[model], 4),
                )
                for model in sorted(rates, key=cores.__getitem__, reverse=True)
            },
            headroom=round(simulator.headroom(rates, at_least=self.growth), 2),
            busy_cores=round(outcome.busy_cores, 3),
            awake_mib=round((machine.base_bytes + held) / MIB),
            wakes_per_second=round(outcome.wake_rate, 3),
        )


def _progress(on_step: Callable[[str], None]) -> Callable[[], None]:
    count, due = 0, time.monotonic() + _PROGRESS_SECONDS

    def note_simulation() -> None:
        nonlocal count, due
        count += 1
        if time.monotonic() > due:
            due = time.monotonic() + _PROGRESS_SECONDS
            on_step(f"  {counted(count, 'simulation')} so far")

    return note_simulation
