"""What a process of the job finds out about its attempt from its environment."""

from __future__ import annotations

import os
from pathlib import Path

from ...formats.bundle import Bundle
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import ATTEMPT, BUNDLE, RUN
from ...formats.secrets import Secrets
from ..workdir.working_folder import Workdir


class Run:
    """The attempt's number, folders and settings."""

    def __init__(self) -> None:
        self.attempt = int(os.environ[ATTEMPT])
        self.layout = RunLayout(Path(os.environ[RUN]))
        self.bundle = Bundle(Path(os.environ[BUNDLE]))
        self.manifest = self.bundle.manifest()
        self.settings = RunSettings.read(self.layout.settings, self.bundle.settings)
        self.secrets = Secrets.from_environment(self.settings.secrets)
        self.workdir = Workdir.current(self.layout, self.manifest, self.settings)
        self.lasting = Workdir.of(self.layout, self.manifest, self.settings, None)
