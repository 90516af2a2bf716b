"""What a check reports, and the two forms that it is printed in."""

from dataclasses import dataclass, field

import orjson


@dataclass(frozen=True)
class Finding:
    name: str
    held: bool | None  # None for a measurement, which cannot fail.
    text: str
    figures: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        mark = {True: "ok", False: "FAILED", None: ""}[self.held]
        return f"{mark:8}{self.name:30}{self.text}"


@dataclass
class Report:
    about: dict[str, object]  # The model, the device and the releases.
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Such as a fast path that was given up.

    @property
    def passed(self) -> bool:
        return all(finding.held is not False for finding in self.findings)

    def to_json(self) -> str:
        return orjson.dumps({"passed": self.passed, **vars(self)}).decode()

    def __str__(self) -> str:
        about = [f"{key:22}{value}" for key, value in self.about.items()]
        warnings = [f"{'warning':8}{warning}" for warning in self.warnings]
        verdict = "All checks held." if self.passed else "A check FAILED. Do not rely on this model on this device."
        return "\n".join([*about, "", *map(str, self.findings), *warnings, "", verdict])
