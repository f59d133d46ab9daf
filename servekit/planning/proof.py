"""Proving one machine of a plan: its share on a private server, under its real traffic."""

from collections.abc import Mapping
from dataclasses import replace

from servekit.bench.analysis.result import Result
from servekit.bench.commands import Benchmark
from servekit.bench.load.traffic_file import Demand
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.planning.other_load import OtherLoad
from servekit.planning.profiles import target_on
from servekit.planning.result import Measured, Proof
from servekit.planning.simulation import Simulator, highest_passing, milliseconds
from servekit.planning.workload import Rates, slowed
from servekit.server.private import private_server
from servekit.supervisor.budget import Budget

_LEAST_SLOWDOWN, _MOST_SLOWDOWN = 1.1, 4.0


class Prover:
    def __init__(
        self,
        project: Project,
        archives: Mapping[str, Archive],
        demands: Mapping[str, Demand],
        simulator: Simulator,
        other_load: OtherLoad,
    ) -> None:
        self._project, self._archives, self._demands = project, archives, demands
        self._simulator, self._other_load = simulator, other_load

    def prove(self, rates: Rates, benchmark: Benchmark, planned_machines: int) -> Proof:
        result = self.measure(rates, benchmark)
        predicted = self._simulator.run(rates, with_generator=True)
        p99 = {model.name: milliseconds(seconds) for model, seconds in predicted.p99.items()}
        goals = {goal.model: goal for goal in result.goals}
        generator = sum(run.generator_cpu for run in result.runs) / len(result.runs)
        proof = Proof(
            models={
                each.model: Measured(
                    rate=each.rate or 0,
                    predicted_p99_ms=p99[each.model],
                    p99_ms=result.models[each.model].p99_ms,
                    goal=goals[each.model],
                )
                for each in result.targets
            },
            predicted_busy_cores=predicted.busy_cores,
            busy_cores=result.server.busy_cores + generator if result.server else None,
            folder=benchmark.out.name if benchmark.out else "",
            planned_machines=planned_machines,
        )
        proof.slowdown = self._slowdown(rates, proof) if proof.missed else None
        return proof

    def measure(self, rates: Rates, benchmark: Benchmark) -> Result:
        demands = [
            self._demands[model.name]._replace(rate=rate, p99_ms=model.p99_ms)
            for model, rate in rates.items()
        ]
        archives = [self._archives[each.model] for each in demands]
        size = self._simulator.machine.budget
        with private_server(self._project, archives, Budget(size=size, ceiling=size)) as server:
            benchmark = replace(benchmark, timeout=server.client.timeout)
            located = target_on(server, demands[0].model)
            (result, folder), _ = self._other_load.measure(
                server, lambda: benchmark.measure_traffic(located, demands, server)
            )
        if result.failure:
            raise UserError(f"The real load failed: {result.failure} Its runs are in {folder}.")
        return result

    def _slowdown(self, rates: Rates, proof: Proof) -> float:
        """The factor on every cost at which the simulation is as slow as a miss was."""

        def is_quicker_than_measured(factor: float) -> bool:
            outcome = self._simulator.run(slowed(rates, factor), with_generator=True)
            for model, seconds in outcome.p99.items():
                if model.name in proof.missed:
                    measured = (proof.models[model.name].p99_ms.value or 0) / 1000
                    if seconds < max(measured, model.limit_seconds):
                        return True
            return False

        return highest_passing(is_quicker_than_measured, _LEAST_SLOWDOWN, _MOST_SLOWDOWN)
