"""Saves XGBoost's data sets, which cannot be pickled, in XGBoost's own file format."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import xgboost

from ..state.packing import Packer
from ..state.registry import content_of, reduces, stored


@reduces(xgboost.DMatrix)
def _matrix(packer: Packer, matrix: Any) -> Any:
    if type(matrix) is not xgboost.DMatrix:  # The others have no file format. They are made again.
        return None
    with tempfile.TemporaryDirectory() as folder:
        matrix.save_binary(path := os.path.join(folder, "data"))
        return _load, (Path(path).read_bytes(),)


@stored("xgboost.matrix")
def _load(content: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").write_bytes(content)
        return xgboost.DMatrix(os.path.join(folder, "data"))


@content_of(xgboost.Booster)
def _trees(booster: Any) -> Any:
    return (bytes(booster.save_raw()),)
