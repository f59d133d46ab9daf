"""The base classes of a locustfile's users. Importing them adds the suite to Locust."""

from typing import ClassVar

import gevent
from locust.exception import StopUser

from servekit.bench.in_locust.scenario import Scenario
from servekit.bench.in_locust.suite import Suite
from servekit.bench.in_locust.traffic import CheckedUser

__all__ = ["ApiUser", "ModelUser"]

_suite = Suite()


class ModelUser(CheckedUser):
    """Loads one of the chosen models whose replies are of a kind in `replies`."""

    abstract = True
    replies: ClassVar[tuple[str, ...]]

    def on_start(self) -> None:
        self._sender = _suite.scenario.assign(self.replies) if _suite.scenario else None

    def predict(self) -> None:
        """Send the next image, and check the reply."""
        _rest_if_over()
        if self._sender is None:
            raise StopUser
        self._sender.send_in_closed_loop(_suite.traffic, self)

    @classmethod
    def _join(cls, scenario: Scenario, users: int) -> None:
        cls.weight = scenario.share_of(cls.replies)


class ApiUser(CheckedUser):
    """One user of the management API, where there is one. Its calls are reported apart."""

    abstract = True

    @property
    def model(self) -> str:
        """The first of the chosen models."""
        return self._scenario().targets[0].model

    def next_worker_count(self) -> int | None:
        """From --scale-workers, in turn."""
        return next(self._scenario().next_worker_count, None)

    def call(self, name: str, call: str) -> None:
        """`call` is a method and a path, such as "GET /models"."""
        target = self._scenario().targets[0]
        if target.management_url is None:
            raise StopUser
        _suite.traffic.request(self, f"{name} (management)", target.management_url, call, target)

    def _scenario(self) -> Scenario:
        _rest_if_over()
        assert _suite.scenario
        return _suite.scenario

    @classmethod
    def _join(cls, scenario: Scenario, users: int) -> None:
        # It counts among Locust's users, so it must not be the only one.
        cls.fixed_count = int(scenario.targets[0].management_url is not None and users > 1)
        cls.weight = 0


def _rest_if_over() -> None:
    while _suite.traffic.stopping.is_set():
        gevent.sleep(1)  # until Locust stops this user
