"""Write reference/flags.md from the commands' own options: python docs/write_flags.py"""

import argparse
from collections import Counter
from pathlib import Path

from dlrm_pipeline.cli.commands import COMMANDS
from dlrm_pipeline.cli.main import build_parser

PAGE = Path(__file__).parent / "reference" / "flags.md"
INTRODUCTION = """# Flags

<!-- docs/write_flags.py writes this page. To change a line, change its option in dlrm_pipeline/options. -->

`--help` shows a command's everyday flags, and `--help-all` all of them. In Python, `--min-count 3` is `min_count=3`.
"""
# A flag that so many commands take is described once. One with many flags gets a table for each group.
SHARED_BY, MOST_ROWS = 4, 20


def row_of(action: argparse.Action) -> str:
    spelling = " ".join([*action.option_strings, str(action.metavar or "")]).strip()
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{spelling}`", str(action.help))) + " |"


def table_of(title: str, rows: list[str]) -> str:
    return "\n".join([f"| {title.capitalize()} | |", "|---|---|", *rows, ""])


def groups_of(name: str) -> dict[str, dict[str, str]]:
    """For each group of a command's flags, each one's row of the table and its name."""
    groups = build_parser(name, name, shows_all=True)._action_groups[2:]  # The first two are argparse's own.
    return {
        str(group.title): {row_of(action): "".join(action.option_strings) for action in group._group_actions}
        for group in groups
    }


def render() -> str:
    commands = {name: groups_of(name) for name in COMMANDS}
    flags = [row for groups in commands.values() for rows in groups.values() for row in rows if rows[row]]
    shared, parts = [row for row, count in Counter(flags).items() if count >= SHARED_BY], [INTRODUCTION]
    for name, groups in commands.items():
        taken = ", ".join(f"`{rows[row]}`" for rows in groups.values() for row in rows if row in shared)
        also = f" Its [shared flags](#shared-flags) are {taken}." if taken else ""
        own = {title: [row for row in rows if row not in shared] for title, rows in groups.items()}
        if len(together := [row for rows in own.values() for row in rows]) <= MOST_ROWS:
            own = {"argument": together}
        parts += [f"## {name}\n", f"{COMMANDS[name].summary}{also}\n"]
        parts += [table_of(title, rows) for title, rows in own.items() if rows]
    return "\n".join([*parts, "## Shared flags\n", table_of("flag", shared)])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
