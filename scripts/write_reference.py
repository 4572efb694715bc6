"""Rewrite the tables in docs/config.md from the schema. A test fails when they are out of date."""

from pathlib import Path

from cnncli.config.reference import reference_tables

MARKER = "<!-- The rest is written by scripts/write_reference.py -->\n\n"

page = Path(__file__).resolve().parents[1] / "docs" / "config.md"
page.write_text(page.read_text("utf-8").partition(MARKER)[0] + MARKER + reference_tables(), "utf-8")
