"""Removes what pymon never runs from the environment of the Python that runs this.

It is for packages and `make install-home`, which have the locked libraries. `make install` takes
the newest, which may need other files.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

# Patterns under site-packages. Each library's .dist-info stays, because it holds the licence.
# pip stays too: `pymon export` tells users to fetch a tracker's library with it.
UNUSED = {
    "bytecode, which is compiled again afterwards": "**/__pycache__",
    "setuptools": "setuptools setuptools-* pkg_resources _distutils_hack distutils-*.pth",
    "test suites": "**/tests numpy/_core/*_tests.* pyarrow/*_tests.* matplotlib/**/sample_data",
    "what only compilers and type checkers read": """
        **/*.pyi **/*.pyx **/*.pxd **/*.pxi **/*.a fontTools/**/*.c numpy/_core/include
        numpy/distutils numpy/f2py pyarrow/include pyarrow/includes pyarrow/src""",
    "Arrow's network clients": """
        pyarrow/*flight* pyarrow/_azurefs.* pyarrow/_gcsfs.* pyarrow/_s3fs.*
        pyarrow/libarrow_azure.* pyarrow/libarrow_gcs.* pyarrow/libarrow_s3.*""",
    "Pillow's AVIF codec": "PIL/_avif.* pillow.libs/libavif*",
    "plotly's table library": "narwhals",
}
# The HTML report embeds plotly's JavaScript, and uses its Python only to find that file.
KEPT_OF_PLOTLY = {"__init__.py", "package_data", "plotly.min.js"}
# Patterns under the environment: the libraries' own commands, and plotly's Jupyter extension.
UNUSED_BESIDE = "bin/f2py bin/numpy-config bin/plotly* include share"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def matches(folder: Path, patterns: str) -> list[Path]:
    return [path for pattern in patterns.split() for path in folder.glob(pattern)]


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("slim.py must be run by the Python of pymon's own environment.")
    libraries = Path(sysconfig.get_path("purelib"))
    plotly = matches(libraries, "plotly/* plotly/package_data/*")
    for path in (
        *matches(libraries, " ".join(UNUSED.values())),
        *(path for path in plotly if path.name not in KEPT_OF_PLOTLY),
        *matches(Path(sys.prefix), UNUSED_BESIDE),
    ):
        remove(path)


if __name__ == "__main__":
    main()
