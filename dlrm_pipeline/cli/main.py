"""The command line. It imports nothing heavy until the flags are parsed."""

import argparse
import atexit
import ctypes
import gc
import json
import os
import sys
import typing
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import dlrm_pipeline
from dlrm_pipeline import registry
from dlrm_pipeline.base.console import printable
from dlrm_pipeline.cli.commands import COMMANDS, Command
from dlrm_pipeline.errors import PipelineError, PipelineWarning, suggestion, warn
from dlrm_pipeline.options.declaration import Option, flag

_GROUPS = (
    "everyday",
    "splits",
    "columns",
    "model",
    "optimization",
    "drift",
    "large tables",
    "earlier work",
    "text files",
    "resources",
    "output",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        flags = [name for action in self._actions for name in action.option_strings]
        hint = suggestion(unknown[0], flags) if unknown and unknown[0].startswith("-") else ""
        self.exit(2, f"error: {printable(message)}. {hint if hint.startswith('Did') else 'See --help-all.'}\n")


def build_parser(name: str, program: str | None, shows_all: bool = False) -> argparse.ArgumentParser:
    """A parser of all a command's options. Its help lists the everyday ones, or with `shows_all`, all."""
    command = COMMANDS[name]
    positional = [
        {"*": "[{} ...]", "+": "{} ..."}.get(settings.get("nargs", ""), "{}").format(settings["metavar"])
        for argument, settings in command.arguments.items()
        if not argument.startswith("-")
    ]
    usage = " ".join(["%(prog)s", *positional, "[options]"])
    parser = _Parser(program, usage, command.summary, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--help-all", action="help", help="show every option and exit")
    groups = {title: parser.add_argument_group(title) for title in _GROUPS if shows_all or title == "everyday"}
    for argument, settings in command.arguments.items():
        action: dict[str, Any] = {"action": _StoreOnce} if argument.startswith("-") else {}
        groups["everyday"].add_argument(argument, **action | settings)
    for option in command.options.declared().values():
        hidden: dict[str, Any] = {} if shows_all or option.group == "everyday" else {"help": argparse.SUPPRESS}
        groups.get(option.group, parser).add_argument(flag(option.name), **_argparse_settings(option) | hidden)
    return parser


def _argparse_settings(option: Option) -> dict[str, Any]:
    """Values stay text here: the options convert and check them, the same for flags and for keywords."""
    if option.kind is bool:
        return {"action": "store_true", "help": option.help}
    default = "" if option.default in (None, ()) else f" (default: {option.default})"
    takes_names = typing.get_args(option.kind)[:1] == (str,)
    return {
        "metavar": option.metavar or "|".join(option.choices) or ("N" if option.kind is int else "X"),
        "help": option.help + default,
        "action": "append" if option.repeatable else _AppendNames if takes_names else _StoreOnce,
    }


class _AppendNames(argparse.Action):
    """A list of names that is given twice adds up."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, f"{getattr(namespace, self.dest, '')},{values}")


class _StoreOnce(argparse.Action):
    """If a flag is given twice, the last counts, with a warning. Wrapper scripts override flags that way.

    Two columns are an error: whoever names them expects both to be used.
    """

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, values)) != values:
            twice = f"{option_string} is given twice, as {earlier!r} and as {values!r}"
            if self.metavar in ("COL", "COLUMN"):
                parser.error(f"{twice}, and takes one column")
            warn(f"{twice}. The last one counts.")
        setattr(namespace, self.dest, values)


def run_command(name: str, arguments: Sequence[str] | None = None, program: str | None = None) -> None:
    # Importing torch and numba makes a million long-lived objects. Garbage collection over them, as they come and
    # again at exit, costs about a second.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    # torch's threads otherwise spin for milliseconds after each operation, on cores that other threads are waiting for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "300")
    if name == "train":
        _keep_freed_memory()
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always" if is_first_rank else "ignore", PipelineWarning)
            warnings.showwarning = _show_warning
            parser = build_parser(name, program, "--help-all" in (sys.argv if arguments is None else arguments))
            _call(name, COMMANDS[name], vars(parser.parse_intermixed_args(arguments)))
    except PipelineError as error:
        sys.exit(f"error: {printable(str(error))}" if is_first_rank or not error.on_every_rank else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings report every object that is left as a leak.
        gc.freeze()


def _call(name: str, command: Command, keywords: dict[str, Any]) -> None:
    by_position = [keywords.pop(argument, None) or None for argument in command.arguments if argument[0] != "-"]
    named = {
        argument[2:]: keywords.pop(argument[2:])
        for argument in command.arguments
        if argument[2:] in keywords and argument[0] == "-"
    }
    command.options.parse(keywords)  # A wrong value is reported before the slow imports.
    function = registry.find(command.function) if command.function else getattr(dlrm_pipeline, name)
    result = function(*by_position, **named, **keywords)
    if keywords.get("json"):
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    elif command.prints_result:
        print(printable(repr(result)))
    if status := getattr(result, "exit_status", 0):
        sys.exit(status)


def _show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
    ours = issubclass(category, PipelineWarning)
    text = (
        f"warning: {printable(str(message))}\n" if ours else warnings.formatwarning(message, category, filename, lineno)
    )
    sys.stderr.write(text)


def main(arguments: Sequence[str] | None = None) -> None:
    """The installed `dlrm-pipeline`: the first word names the command."""
    arguments = sys.argv[1:] if arguments is None else arguments
    names = {name.replace("_", "-"): name for name in COMMANDS}
    listed = "\n".join(f"  {word:19}{COMMANDS[name].summary}" for word, name in names.items())
    parser = _Parser(
        "dlrm-pipeline",
        "%(prog)s COMMAND [options]",
        f"commands:\n{listed}",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=dlrm_pipeline.__version__)
    parser.add_argument("command", choices=names, metavar="COMMAND", help="COMMAND --help lists its options")
    word = parser.parse_args(arguments[:1] or ["--help"]).command
    run_command(names[word], arguments[1:], f"dlrm-pipeline {word}")


def _keep_freed_memory() -> None:
    """glibc returns large freed blocks to the system, and each step would then fault their pages in again."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
            library.mallopt(mmap_threshold, 32 << 20)
            library.mallopt(trim_threshold, 256 << 20)
