"""A job: one run's settings, its folder, and how it was asked for."""

from dataclasses import dataclass, field
from pathlib import Path

from runner.config.experiment import Experiment, describe_experiment, list_changes
from runner.config.parts import Part
from runner.config.settings import Settings
from runner.errors import ConfigError


@dataclass(frozen=True)
class Origin:
    """The command behind a run, kept so that we can print one like it, and resume from anywhere."""

    overrides: list[str] = field(default_factory=list)
    # Those that say where configs are, such as -cd DIR.
    flags: list[str] = field(default_factory=list)
    # The option chosen in each config group.
    choices: dict[str, str] = field(default_factory=dict)
    # The keys that were given as ${...}, with that text.
    formulas: dict[str, str] = field(default_factory=dict)
    working_folder: str = ""
    # Where the run was first written.
    folder: str = ""


@dataclass(frozen=True)
class Job:
    settings: Settings
    origin: Origin
    folder: Path
    # In a sweep: what sets this run apart, and the sweep's name.
    name: str | None = None
    group: str | None = None

    def experiment(self, examples: int | None) -> Experiment:
        return describe_experiment(self.settings, examples, self.origin.folder)

    def require_same_experiment(self, stored: "Job") -> None:
        if changes := stored.experiment(None).changes(self.experiment(None)):
            raise ConfigError(
                f"That would make it another experiment:\n{list_changes(changes)}",
                "Start a new run, or use branch_from= to go on with other settings.",
            )

    def option(self, part: Part) -> str:
        """What to call a part: the option that was chosen, or else its target."""
        chosen = self.origin.choices.get(part.path, "custom")
        retargeted = any(
            override.lstrip("+").startswith(f"{part.path}._target_=")
            for override in self.origin.overrides
        )
        return part.name if chosen == "custom" or retargeted else chosen
