"""Running a test under plain Locust, in one process or with a master and its workers."""

import logging
import math
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gevent
from locust import events
from locust.runners import STATE_MISSING, MasterRunner, WorkerRunner

from servekit.bench.analysis.assembly import assemble
from servekit.bench.analysis.goals import error_goal, latency_goal, model_goals
from servekit.bench.analysis.result import Result
from servekit.bench.analysis.runs import Run
from servekit.bench.in_locust.gathering import Collector, Reporter
from servekit.bench.in_locust.open_loop import ScheduledUser, send_on_schedule
from servekit.bench.in_locust.options import add_options
from servekit.bench.in_locust.scenario import Scenario
from servekit.bench.in_locust.traffic import Traffic, now
from servekit.bench.load.plan import Load, arrivals
from servekit.bench.load.server_use import UseMeter
from servekit.bench.report import text
from servekit.bench.report.folder import make_folder
from servekit.bench.report.saving import save
from servekit.common.errors import UserError
from servekit.common.terminal import report_error, say

_MIN_WINDOW_SECONDS = 1.0
_SEND, _FINISH, _REPORT = "servekit_send", "servekit_finish", "servekit_report"


class Suite:
    """Handles Locust's events, which fire in every process. Workers send the load, and the master
    computes the result. A lone process does both."""

    scenario: Scenario | None = None
    traffic: Traffic

    def __init__(self) -> None:
        self._running = False
        self._result: Result | None = None
        events.init_command_line_parser.add_listener(add_options)
        events.init.add_listener(self._on_init)

    def _on_init(self, environment: Any, **_: object) -> None:
        self._environment, self._runner = environment, environment.runner
        logging.getLogger("httpx").setLevel(logging.WARNING)  # Locust would print its every call
        self._options = environment.parsed_options
        self._is_worker = isinstance(self._runner, WorkerRunner)
        self._is_master = isinstance(self._runner, MasterRunner)
        self._runner.register_message(_SEND, lambda msg, **_: self._send(msg.data), concurrent=True)
        self._runner.register_message(_FINISH, lambda **_: self._finish(), concurrent=True)
        self._runner.register_message(_REPORT, lambda msg, **_: self._add(msg.node_id, msg.data))
        events.test_start.add_listener(self._start)
        events.spawning_complete.add_listener(self._on_all_started)
        events.test_stopping.add_listener(self._finish)
        if self._is_worker:
            events.report_to_master.add_listener(self._on_report_due)
            events.quitting.add_listener(self._finish)
            return
        events.quitting.add_listener(self._set_exit_code)
        if self._options.headless:
            events.quit.add_listener(self._print)  # after Locust's own tables
            if not self._prepare():
                sys.exit(1)

    def _prepare(self) -> bool:
        try:
            worker = max(0, getattr(self._runner, "worker_index", 0))
            classes = self._environment.user_classes
            replies = {kind for each in classes for kind in getattr(each, "replies", ())}
            self.scenario = Scenario(self._environment.host, self._options, worker, replies)
            self._environment.host = self._environment.host or self.scenario.targets[0].urls[0]
            if not self._is_worker:
                out = Path(self._options.out) if self._options.out else None
                name = "traffic" if self.scenario.rate else "-".join(self.scenario.shares)[:100]
                self._folder = make_folder(out, name)
        except (UserError, OSError) as error:
            logging.error(error)  # the web UI shows Locust's log
            self.scenario, self._problem = None, str(error)
        return self.scenario is not None

    def _start(self, **_: object) -> None:
        if self._is_worker or not self._options.headless:
            self._prepare()
        self._running, self._result = True, None
        self._collector = Collector()
        self.traffic = Traffic(self._options.timeout, self._on_abort)
        self._reporter = Reporter(self.traffic)
        if self.scenario is None:
            self.traffic.abort(self._problem)
            return
        self._is_sending = False
        self._meter = None if self._is_worker else UseMeter(self.scenario.targets[0])
        for user_class in self._environment.user_classes:
            if hasattr(user_class, "_set_share"):
                user_class._set_share(self.scenario, self._runner.target_user_count)

    def _on_all_started(self, user_count: int, **_: object) -> None:
        """Start the measurement. A change in the number of users fires this again."""
        if self._running:
            fixed = sum(user_class.fixed_count for user_class in self._environment.user_classes)
            self._users = user_count - fixed
            self._collector.steady_from = now() + self._options.warm_up
            if self.scenario and self.scenario.rate and not (self._is_worker or self._is_sending):
                self._is_sending = True
                self._runner.send_message(_SEND, len(self._workers()) if self._is_master else 1)

    def _send(self, processes: int) -> None:
        """Send this process's share of a traffic file, until the test stops."""
        if not (self._running and self.scenario):
            return
        scenario, traffic, origin = self.scenario, self.traffic, now()
        seed = max(0, getattr(self._runner, "worker_index", 0))
        times = (origin + each for each in arrivals(scenario.rate / processes, math.inf, seed))
        user = ScheduledUser(self._environment)
        gevent.spawn(send_on_schedule, user, traffic, scenario.senders, times, seed, True)

    def _workers(self) -> list[str]:
        """The workers that send load. A traffic file needs no users for that."""
        is_open_loop = self.scenario and self.scenario.rate
        alive = (each for each in self._runner.clients.all if each.state != STATE_MISSING)
        return [each.id for each in alive if each.user_count or is_open_loop]

    def _on_report_due(self, **_: object) -> None:
        if self._running:
            self._runner.send_message(_REPORT, self._reporter.report())

    def _on_abort(self, reason: str) -> None:
        if self._is_worker:
            self._on_report_due()
        else:
            self._end_test()

    def _add(self, process: str, report: dict[str, Any]) -> None:
        self._collector.add(process, report)
        if report["aborted"]:
            self._end_test()

    def _end_test(self) -> None:
        if self._running:
            gevent.spawn(self._runner.quit if self._options.headless else self._runner.stop)

    def _finish(self, **_: object) -> None:
        if not self._running:
            return
        self._running, end = False, now()
        self.traffic.finish()
        if self._is_master:
            self._collector.aborted = self._collector.aborted or self.traffic.aborted
            self._wait_for_workers()
        else:
            self._runner.send_message(_REPORT, self._reporter.report(final=True))
        if self._is_worker or self.scenario is None:
            return
        with suppress(UserError):  # the server may be gone
            self.scenario.restore_workers()
        started = self._collector.steady_from is not None
        load = Load(mode="users", amount=self._users if started else self._runner.target_user_count)
        if self.scenario.rate:
            load = Load(mode="rate", amount=self.scenario.rate)
        use = self._meter.read() if self._meter else None
        run = replace(self._collector.run(load, end), server=use)
        self._save_result(self.scenario, run)
        if not self._options.headless:
            self._print()

    def _wait_for_workers(self) -> None:
        """Ask the workers to finish first, since a quitting master gives them only 0.5 s."""
        self._runner.send_message(_FINISH)
        while not self._collector.has_finished(self._workers()):
            gevent.sleep(0.05)

    def _save_result(self, scenario: Scenario, run: Run) -> None:
        options = self._options
        result = assemble(scenario.targets, scenario.settings, [run], run.load, options.warm_up)
        if run.seconds < _MIN_WINDOW_SECONDS and not run.aborted:
            result.failure = (
                "No steady window is left to measure after starting the users and a warm-up of "
                f"{options.warm_up:g} s. Raise -t or -r, or lower --warm-up."
            )
        inference = [run.only(list(scenario.shares))]
        limits = {0.95: options.p95, 0.99: options.p99}
        if requests := result.summary.requests:
            result.goals.append(error_goal(result.summary.errors, requests, options.max_error_rate))
        result.goals += [latency_goal(inference, q, limit) for q, limit in limits.items() if limit]
        if scenario.rate:
            result.goals += model_goals(scenario.targets, inference)
        save(self._folder, result, [run])
        self._result = result

    def _set_exit_code(self, **_: object) -> None:
        self._finish()
        if result := self._result:
            passed = result.has_passed and not self._runner.exceptions
            self._environment.process_exit_code = 0 if passed else 1
        elif self._options.headless:
            self._environment.process_exit_code = 1

    def _print(self, **_: object) -> None:
        if self._result is None:
            return
        say()
        text.print_result(self._result, self._folder)
        if self._result.failure:
            report_error(self._result.failure)
