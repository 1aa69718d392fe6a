"""Adds to the wheel a type stub for each module that has no file, such as `exactmetrics.image.sam`.

`python -m tests.stubs.make` lists them in `_stub_modules.txt`. All other settings are in pyproject.toml.
"""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStubs(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        built = Path(self.build_lib, "exactmetrics")
        for line in Path("exactmetrics/_stub_modules.txt").read_text().splitlines()[1:]:
            module, *own_lines = line.split("\t")
            lines = [f"from exactmetrics.{module.rpartition('.')[0]} import *", *own_lines]
            built.joinpath(*module.split(".")).with_suffix(".pyi").write_text("\n".join(lines) + "\n")
        for stub in built.rglob("__init__.pyi"):  # every name is declared now, so any other is a mistake
            stub.write_text(stub.read_text().partition("from types import ModuleType\n")[0])


setup(cmdclass={"build_py": BuildWithStubs})
