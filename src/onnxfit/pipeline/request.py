"""The user's options, with the files and names in them looked up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxfit.options import Options
from onnxfit.pipeline import schedule
from onnxfit.registry import Registry
from onnxfit.rewrite.optimizer import Optimizer
from onnxfit.samples.reading import Data
from onnxfit.targets.loading import load_target
from onnxfit.targets.target import Target
from onnxfit.verifier.precision import UserTolerance


@dataclass(frozen=True)
class Request:
    options: Options
    registry: Registry
    target: Target
    profile_files: list[Path]
    data: Data | None

    @staticmethod
    def of(options: Options) -> Request:
        registry = options.registry or Registry()
        profile_files: list[Path] = []
        target = registry.extend(load_target(options.target, profile_files))
        data = None if options.data is None else Data(options.data)
        return Request(options, registry, target, profile_files, data)

    @cached_property
    def optimizers(self) -> tuple[Optimizer, ...]:
        asked = self.options
        return tuple(schedule.choose(self.registry, self.target, asked.only, asked.skip, asked.enable, asked.options))

    @property
    def user_tolerance(self) -> UserTolerance | None:
        rtol, atol = self.options.rtol, self.options.atol
        return None if rtol is None and atol is None else UserTolerance(rtol or 0.0, atol or 0.0)
