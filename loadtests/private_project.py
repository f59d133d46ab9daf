"""A scratch project whose servers use free loopback ports, run through the command line."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from servekit.common.project import Project
from servekit.server.private import private_settings


@dataclass(frozen=True)
class PrivateProject(Project):
    checkout: Path | None = None  # of another release of servekit, which then runs the commands

    @classmethod
    def like(cls, source: Project, root: Path) -> Self:
        """Make a project in the folder `root`, with the settings of `source`."""
        root.mkdir(parents=True, exist_ok=True)
        private_settings(source).write((project := cls(root)).config)
        return project

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return [sys.executable, "-P", "-m", "servekit", *arguments]

    def run(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        command = self.command(*arguments)
        variables = os.environ | ({"PYTHONPATH": str(self.checkout)} if self.checkout else {})
        return subprocess.run(command, cwd=self.root, env=variables, capture_output=True, text=True)
