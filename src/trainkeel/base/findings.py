"""Where a sample came from, and what the check has to say about it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainkeel.base.errors import InputError

Severity = Literal["error", "warning"]

_EXAMPLES = 3


@dataclass(frozen=True)
class Origin:
    """A file and a zero-based index in it. In a user's own loop: no file, and the id they gave."""

    file: str | None
    index: Any

    def __str__(self) -> str:
        return f"sample {self.index}" if self.file is None else f"{self.file}[{self.index}]"


@dataclass(frozen=True)
class Finding:
    """One fault or doubt in the data. With an `index` it is about a sample, else about the set."""

    code: str
    severity: Severity
    message: str
    file: str | None = None
    index: int | None = None

    @property
    def place(self) -> str:
        return self.file or "" if self.index is None else str(Origin(self.file, self.index))

    @property
    def bars_set(self) -> bool:
        """Whether it is an error that leaving samples out cannot mend."""
        return self.severity == "error" and self.index is None


def coded(
    severities: Mapping[str, Severity], code: str, message: str, place: Origin | str | None = None
) -> Finding:
    """`place` is a sample, a file, or None for the whole set."""
    if isinstance(place, Origin):
        return Finding(code, severities[code], message, place.file, place.index)
    return Finding(code, severities[code], message, place)


def faulty_samples(findings: Iterable[Finding]) -> set[Origin]:
    errors = (f for f in findings if f.severity == "error" and f.index is not None)
    return {Origin(finding.file, finding.index) for finding in errors}


def refuse(errors: list[Finding]) -> None:
    if errors:
        raise InputError(f"the data has errors.\n{render(errors)}")


def grouped(findings: Iterable[Finding]) -> dict[tuple[str, str], list[Finding]]:
    """By severity and code, with the errors first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.code), []).append(finding)
    return dict(sorted(groups.items()))


def render(findings: Iterable[Finding]) -> str:
    """Findings as text: a few lines for each code, however often it occurs."""
    lines = []
    for (severity, code), alike in grouped(findings).items():
        lines.append(f"{severity} {code}" + (f" ({len(alike):,} times)" if alike[1:] else ""))
        lines += [f"  {f.place}{': ' if f.place else ''}{f.message}" for f in alike[:_EXAMPLES]]
        if rest := alike[_EXAMPLES:]:
            places = ", ".join(f.place for f in rest[:_EXAMPLES] if f.place)
            more = ", ..." if rest[_EXAMPLES:] else ""
            lines.append(f"  and {len(rest):,} more (`check --json` lists all): {places}{more}")
    return "\n".join(lines)
