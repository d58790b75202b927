"""Compiles the on-chain programs whenever a wheel is built, editable or not."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompilePrograms(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)  # the package being built is not installed yet
        from localnet.build import build_all

        build_all()
        build_data["artifacts"].append("/localnet/binaries/*.so")  # git ignores them, so hatch would too
