"""How far a launch has come with SkyPilot: `launches/TAG.sky.json`. Intent is written first."""

from __future__ import annotations

from pathlib import Path

from ...formats.json_files import checking, read_json, write_json
from ...model.records import changed
from ...model.spec import Stored


class LaunchFile(Stored):
    """What the next supervisor needs in order to go on with a launch."""

    asked: float | None = None  # When the managed job was asked for.
    request: str | None = None
    number: int | None = None
    prices: dict[str, float] = {}
    on_demand: dict[str, float] = {}
    controller_price: float = 0.0
    leave_at: float | None = None

    @staticmethod
    def path(folder: Path, tag: str) -> Path:
        return folder / "launches" / f"{tag}.sky.json"

    @classmethod
    def read(cls, folder: Path, tag: str) -> LaunchFile:
        if not (path := cls.path(folder, tag)).exists():
            return cls()
        with checking(path):
            return cls.model_validate(read_json(path))

    def saved(self, folder: Path, tag: str, **fields: object) -> LaunchFile:
        """Write it with these fields changed, and return that."""
        later = changed(self, **fields)
        write_json(self.path(folder, tag), later.model_dump(mode="json"))
        return later
