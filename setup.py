"""Builds the optional C extension and the type stubs. All other settings are in pyproject.toml."""

import sys
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

SOURCES = Path("exactmetrics/kernels/csrc")
# By this, kernels/extension.py knows a build that is older than the sources in a checkout.
CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
# Buffers joined the stable ABI in 3.11, and a Python without the GIL has none. Those two get a build of their own.
STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
# These follow the user's CFLAGS, and so overrule them. The linker needs them too: with fast-math it would add code that
# makes the whole process flush subnormal numbers to zero.
EXACT_FLOATS = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off"]

extension = Extension(
    "exactmetrics.kernels._compiled",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("SOURCES", str(CHECKSUM)), *[("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI],
    extra_compile_args=[*EXACT_FLOATS, "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"],
    extra_link_args=EXACT_FLOATS,
    py_limited_api=STABLE_ABI,
    optional=True,
)


class BuildWithStubs(build_py):
    """Adds to the wheel a type stub for each module that has no file, such as `exactmetrics.image.sam`.

    `python -m tests.stubs.make` lists them in `_stub_modules.txt`.
    """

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


setup(
    cmdclass={"build_py": BuildWithStubs},
    ext_modules=[extension],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
