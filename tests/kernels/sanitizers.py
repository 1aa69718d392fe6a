"""`python -m tests.kernels.sanitizers` runs the extension's tests under the address and undefined-behaviour sanitizers.

It makes a build of its own, in a temporary folder. Where that cannot be done, it says why and succeeds.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
COMPILER = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
FLAGS = "-g1 -fno-wrapv -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
RUN_TESTS = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("exactmetrics.kernels._compiled", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(["--quiet", "--capture=sys", "-m", "extension", "tests/kernels", *sys.argv[2:]]))
"""


def why_no_build() -> str | None:
    """What this machine lacks to build the extension."""
    if sys.platform == "win32" or not shutil.which(COMPILER[0]):
        return f"there is no C compiler ({COMPILER[0]})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files are not installed"
    return None


def library(name: str) -> str:
    return subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    if reason := why_no_build():
        print(f"The C extension was neither built nor tested: {reason}. The other tests ran without it.")
        return 0
    if sys.platform != "linux" or not all(Path(library(name)).is_absolute() for name in ("libasan.so", "libubsan.so")):
        print("The C extension was not run under the sanitizers: that needs Linux, and GCC with libasan and libubsan.")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", folder, "--build-temp", folder]
        subprocess.run(build, cwd=REPOSITORY, env=os.environ | {"CFLAGS": FLAGS}, check=True)
        if not (built := list(Path(folder).rglob("_compiled*.so"))):
            sys.exit("The C extension did not compile with the sanitizers.")
        environment = {
            # The sanitizer must be loaded first, and must find the C++ library that torch throws its errors with.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so.6')}",
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:handle_segv=0",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-c", RUN_TESTS, built[0], *sys.argv[1:]]
        return subprocess.run(command, cwd=REPOSITORY, env=os.environ | environment).returncode


if __name__ == "__main__":
    sys.exit(main())
