"""Writes the manual pages from the text of `--help`: manual_pages.py PLUGIN DIRECTORY."""

import gzip
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import cffi
import click

from pymon import __version__
from pymon.cli.group import contexts

# The first members of Slurm's struct spank_option
_DECLARATIONS = """
struct option { char *name, *arginfo, *usage; int has_arg; };
struct option **gpu_monitor_options(void);
"""
_OPTIONAL_VALUE = 2


def escaped(text: str) -> str:
    """Keep roff from reading a backslash, a hyphen, or a line's leading dot or quote."""
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("`", r"\(ga")
    return "\n".join(rf"\&{line}" for line in text.replace("'", r"\(aq").splitlines())


def paragraphs(text: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        if paragraph.startswith("\b\n"):  # Click's mark for lines that must not be wrapped
            yield f".PP\n.nf\n{escaped(paragraph[2:])}\n.fi"
        else:
            yield f".PP\n{escaped(paragraph)}"


def entries(pairs: Iterable[tuple[str, str]]) -> list[str]:
    return [f".TP\n\\fB{escaped(term)}\\fR\n{escaped(text)}" for term, text in pairs]


def page(name: str, section: int, purpose: str, parts: dict[str, Iterable[str]]) -> str:
    lines = [f'.TH {name.upper()} {section} "" "pymon {__version__}"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"{name} \- {escaped(purpose)}"]
    for heading, content in parts.items():
        if content := list(content):
            lines += [f".SH {heading}", *content]
    return "\n".join(lines) + "\n"


def command_pages() -> Iterator[tuple[str, int, str]]:
    top, *others = contexts()
    assert isinstance(top.command, click.Group)
    purposes = {
        f"pymon {name}": each.short_help or "" for name, each in top.command.commands.items()
    }
    for context in (top, *others):
        command, path = context.command, context.command_path
        options = (each for each in command.get_params(context) if isinstance(each, click.Option))
        records = (option.get_help_record(context) for option in options)
        listed = [(f"{name.replace(' ', '-')}(1)", text) for name, text in purposes.items()]
        parts = {
            "SYNOPSIS": [escaped(" ".join([path, *command.collect_usage_pieces(context)]))],
            "DESCRIPTION": paragraphs(command.help or ""),
            "OPTIONS": entries(filter(None, records)),
            "COMMANDS": entries(listed if context is top else ()),
            "SEE ALSO": [
                escaped("gpu-monitor(7)" if context is top else "pymon(1), gpu-monitor(7)")
            ],
        }
        name, purpose = path.replace(" ", "-"), purposes.get(path) or command.get_short_help_str(80)
        yield name, 1, page(name, 1, purpose, parts)


def plugin_page(plugin: str) -> tuple[str, int, str]:
    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    # Bind lazily, as Slurm does: the plugin's other symbols exist only inside Slurm.
    library = ffi.dlopen(str(Path(plugin).absolute()), ffi.RTLD_LAZY)
    options, flags = library.gpu_monitor_options(), []
    while option := options[len(flags)]:
        name, value, usage = (
            ffi.string(text).decode() for text in (option.name, option.arginfo, option.usage)
        )
        form = f"[={value}]" if option.has_arg == _OPTIONAL_VALUE else f"={value}"
        flags.append((f"--{name}{form}", usage))
    parts = {
        "DESCRIPTION": paragraphs("pymon's plugin adds these options to sbatch, srun and salloc."),
        "OPTIONS": entries(flags),
        "SEE ALSO": [escaped("pymon(1), pymon-summary(1), sbatch(1), spank(8)")],
    }
    return "gpu-monitor", 7, page("gpu-monitor", 7, "Record a Slurm job's use of GPUs", parts)


def main(plugin: str, directory: str) -> None:
    for name, section, text in (*command_pages(), plugin_page(plugin)):
        path = Path(directory, f"man{section}", f"{name}.{section}.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
