"""The options for constraints, robustness, totals, state distributions and gradients."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cyclopts import Parameter

import grapery as gy
from grapery.cli.options import CriterionOptions, SourceOptions, parse_key_value_pairs
from grapery.cli.output import prepare_table_path
from grapery.core.errors import InputError
from grapery.io.api import is_table_file

_TABLE_OPTIONS = ("columns", "where", "sheet", "exact_labels")


class ModelQuery(NamedTuple):
    mdp: Any
    options: dict[str, Any]  # for `solve` or `evaluate`
    extra_columns: dict[str, Any]  # [S, A] or a list of those by step, for each column's name


@Parameter(name="*", group="Further questions")
@dataclass
class QueryOptions:
    """
    Args:
        limit: COLUMN=BOUND, to keep the total of another column of the model's table at most that. Repeat for more.
        total: Report what the policy collects of this column of the model's table. Repeat for more.
        radius: Assume the worst rows within this L1 distance: a number, or a column of the model's table.
        intervals: Assume the worst probabilities between these two columns of the model's table.
        radius_confidence: Use a log's empirical model, with the radii that hold at this confidence.
        stationary: Report each state's long-run fraction.
        worst_case: Write the worst-case model to this .csv, .parquet or .npz file.
        distribution: Over a horizon, write where the policy is at each step to this .csv or .parquet file.
        gradient: Write the gradient of the value to this .csv or .parquet file.
    """

    limit: list[str] | None = None
    total: list[str] | None = None
    radius: str | None = None
    intervals: tuple[str, str] | None = None
    radius_confidence: float | None = None
    stationary: bool = False
    worst_case: Path | None = None
    distribution: Path | None = None
    gradient: Path | None = None

    def prepare_output_paths(self) -> list[Path | None]:
        return [
            prepare_table_path(self.worst_case, ".npz"),
            prepare_table_path(self.distribution),
            prepare_table_path(self.gradient),
        ]

    def list_passed_options(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None and value is not False]

    def load_query(self, source: str, source_options: SourceOptions, criterion: CriterionOptions) -> ModelQuery:
        self._validate_uncertainty_options()
        if self.radius_confidence is None:
            mdp = source_options.load_model(source, criterion)
        else:
            mdp = _load_empirical_model(source, source_options, criterion)
        self._validate_output_options(has_horizon=criterion.horizon is not None or not isinstance(mdp, gy.MDP))
        bounds = {name: _parse_limit(name, text) for name, text in parse_key_value_pairs("--limit", self.limit).items()}
        radius = None if self.radius is None else _try_parse_float(self.radius)
        radius_columns = [self.radius] if self.radius is not None and radius is None else []
        column_names = [*bounds, *(self.total or ()), *radius_columns]
        extra_columns, robust = _load_extra_columns(source, source_options, column_names, self.intervals or ())
        if self.radius is not None:
            robust = gy.L1(extra_columns[self.radius] if radius is None else radius)
        if self.radius_confidence is not None:
            robust = gy.L1(mdp.radii(self.radius_confidence))
        limits = {name: (extra_columns[name], bound) for name, bound in bounds.items()}
        return ModelQuery(mdp, {"limits": limits or None, "robust": robust}, extra_columns)

    def extend_result(self, result: Any, extra_columns: dict[str, Any]) -> Any:
        """Write the requested files, and return `result` with the requested totals and stationary distribution."""
        if not self.list_passed_options():
            return result
        from grapery.cli.query_results import ExtendedResult, write_distribution, write_gradient

        totals = {name: result.total(extra_columns[name]) for name in self.total or ()}
        extended_result = ExtendedResult(result, totals, self.stationary)
        if self.gradient is not None:
            write_gradient(result, self.gradient)
        if self.distribution is not None:
            write_distribution(result, self.distribution)
        if self.worst_case is not None:
            gy.save(result.worst_case, self.worst_case)
        return extended_result

    def _validate_uncertainty_options(self) -> None:
        option_count = sum(option is not None for option in (self.radius, self.intervals, self.radius_confidence))
        if option_count > 1:
            raise InputError("--radius, --intervals and --radius-confidence each set the uncertainty; keep one")
        if self.worst_case is not None and not option_count:
            raise InputError("--worst-case has no effect without --radius or --intervals; pass one, or omit it")

    def _validate_output_options(self, has_horizon: bool) -> None:
        if self.distribution is not None and not has_horizon:
            raise InputError("--distribution has no effect without --horizon; pass one, or use --stationary")
        if self.worst_case is not None and has_horizon:
            raise InputError("over a horizon there is a worst case for each step; omit --worst-case")


def _try_parse_float(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _parse_limit(name: str, text: str) -> float:
    if (bound := _try_parse_float(text)) is None or not math.isfinite(bound):
        raise InputError(f"--limit {name}={text} has no finite bound; write --limit COLUMN=NUMBER")
    return bound


def _load_empirical_model(source: str, source_options: SourceOptions, criterion: CriterionOptions) -> gy.MDP:
    if (log := source_options.try_load_log(source)) is None:  # it may be an empirical model that was saved
        return source_options.load_model(source, criterion)
    return gy.MDP.from_log(
        log, 1.0 if source_options.discount is None and criterion.horizon else source_options.discount
    )


def _load_extra_columns(
    source: str, source_options: SourceOptions, names: list[str], bound_names: tuple[str, ...]
) -> tuple[dict[str, Any], Any]:
    """Return the columns `names` of the model's table, and `bound_names` as intervals or None."""
    if not names and not bound_names:
        return {}, None
    from grapery.io.tables.extra_columns import read_extra_columns

    if not is_table_file(source):
        name = (names or bound_names)[0]
        raise InputError(f"{name!r} must be a column, and {source} is not a table; pass a model's table")
    options = {name: value for name, value in source_options.to_kwargs().items() if name in _TABLE_OPTIONS}
    return read_extra_columns(source, names, bound_names, **options)
