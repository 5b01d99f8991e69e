"""Rates written out by hand, as in the Stable Diffusion web UI: `0.001:100, 1e-5:1000`."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import PlainValidator

from runner.base.errors import show
from runner.schedules.curve_base import LengthError, ScheduleParams, Shape
from runner.schedules.units import Duration, positive_duration
from runner.schema.keys import Invalid, NonNegative, validate

_FORMAT = "Write rate:until entries with rising bounds, like 0.001:100, 1e-5:1000, 1e-6."


@dataclass(frozen=True)
class Piece:
    rate: float
    until: Duration | None
    text: str = field(compare=False)


def parse_spec(value: Any) -> tuple[Piece, ...]:
    if isinstance(value, list | dict):
        raise Invalid("is not one string", f"Put it in quotes. {_FORMAT}")
    # 1:00, the smallest number that YAML reads in base 60, is 60.
    if isinstance(value, int) and value >= 60:
        raise Invalid(
            f"looks like {value // 60}:{value % 60:02}, which YAML reads as a number in base 60",
            f'Put it in quotes: spec: "{value // 60}:{value % 60:02}".',
        )
    pieces: list[Piece] = []
    for entry in filter(None, map(str.strip, ("" if value is None else show(value)).split(","))):
        if pieces and pieces[-1].until is None:
            raise Invalid(
                f"has the entry '{entry}' after '{pieces[-1].text}', which lasts to the end",
                "Give that one a bound. To sweep over specs, quote each: "
                "\"scheduler.spec='0.01:50,0.001','0.02'\".",
            )
        piece = _parse_entry(entry)
        before = pieces[-1].until if pieces else None
        until = piece.until
        if before and until and before.unit == until.unit and until.amount <= before.amount:
            raise Invalid(f"has the entry '{entry}', whose bound is not after {before}", _FORMAT)
        pieces.append(piece)
    if not pieces:
        raise Invalid("has no entries", _FORMAT)
    return tuple(pieces)


def _parse_entry(entry: str) -> Piece:
    rate, _, bound = (part.strip() for part in entry.partition(":"))
    if ":" in bound:
        raise Invalid(f"has the entry '{entry}', with more than one colon", _FORMAT)
    part = "rate"
    try:
        value = validate(NonNegative, rate)
        part = "bound"
        open_ended = ":" not in entry or bound == "-1"
        return Piece(value, None if open_ended else positive_duration(bound), entry)
    except Invalid as error:
        raise Invalid(f"has the entry '{entry}', whose {part} {error.problem}", error.fix) from None


class Piecewise(Shape):
    """Each entry's rate, up to and including its bound. The last bound ends the run."""

    staircase = announced = True

    def __init__(
        self, params: ScheduleParams, spec: Annotated[Sequence[Piece], PlainValidator(parse_spec)]
    ) -> None:
        self._rates = [max(params.floor, piece.rate) for piece in spec]
        self._bounds = [params.steps(piece.until) if piece.until else math.inf for piece in spec]
        for index in range(1, len(spec)):
            before, until = spec[index - 1].until, spec[index].until
            # Bounds in one unit are known to rise, though a short run may round two together.
            mixed = before and until and before.unit != until.unit
            if mixed and self._bounds[index] <= self._bounds[index - 1]:
                raise LengthError(
                    f"scheduler.spec has the entry '{spec[index].text}', whose bound (update "
                    f"{self._bounds[index]:,}) is not after {before} "
                    f"(update {self._bounds[index - 1]:,}).",
                    _FORMAT,
                )
        for piece, bound in zip(spec, self._bounds, strict=True):
            if params.run_length < bound < math.inf:
                params.warnings.append(
                    f"scheduler.spec has the entry '{piece.text}', whose bound is past the "
                    f"run's end; it is cut to update {params.run_length:,}."
                )
        self.end = int(min(self._bounds[-1], params.run_length))

    def __call__(self, t: int) -> float:
        return self._rates[min(bisect_right(self._bounds, t), len(self._rates) - 1)]
