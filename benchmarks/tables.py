"""Markdown tables, and measured figures beside their targets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    separator = ["---"] * len(headers)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [headers, separator, *rows])


@dataclass(frozen=True)
class Target:
    """A bound on one figure. `template` formats the figure with its unit."""

    name: str
    relation: Literal["at least", "at most"]
    bound: float
    template: str

    def format_result(self, value: float | None) -> str:
        """Format `value`, and state whether it meets the bound."""
        if value is None:
            return "not measured"
        is_met = value >= self.bound if self.relation == "at least" else value <= self.bound
        return f"{self.template.format(value)}, {'met' if is_met else 'MISSED'}"


def format_targets(targets: Iterable[Target], columns: Mapping[str, Mapping[Target, float]]) -> str:
    """Tabulate `targets` beside the figures of `columns`, which is keyed by column title."""
    rows = [
        [
            target.name,
            f"{target.relation} {target.template.format(target.bound)}",
            *(target.format_result(figures.get(target)) for figures in columns.values()),
        ]
        for target in targets
    ]
    return format_table(["", "Target", *columns], rows)
