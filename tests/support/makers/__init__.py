"""Recipes that run libraries too heavy for CI. See fixtures/makers/README.md."""

from pathlib import Path

FIXTURES = Path(__file__).parents[3] / "fixtures" / "makers"
