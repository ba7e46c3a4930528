"""Expanding a sweep's settings to runs, and checking all of them before the first starts."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import starmap
from pathlib import Path
from typing import Any

from jointnet.bundle.resolution import CHECKPOINT_FILENAME
from jointnet.data import Corpus
from jointnet.sweep.cells import Cell, Run, list_pending_runs
from jointnet.sweep.effects import check_keys_have_effect, digest_effective_config, find_varied_terms
from jointnet.sweep.grid import Setting, format_directory_name, format_setting
from jointnet.train.config import Config
from jointnet.train.config_loader import Overrides, merge_configs, parse_override, validate_config
from jointnet.train.model_init import check_model_overrides
from jointnet.train.run import prepare_run
from jointnet.train.run_directory import check_run_directory, find_differences
from jointnet.utils.errors import UserError


@contextmanager
def _attribute_errors(setting: Setting) -> Iterator[None]:
    """Prefix errors with the setting, and suppress warnings, which each run repeats in its log."""
    logging.disable(logging.WARNING)
    try:
        yield
    except UserError as error:
        raise UserError(f"{format_setting(setting)}: {error}" if setting else error) from None
    finally:
        logging.disable(logging.NOTSET)


def _apply_setting(base_values: dict[str, Any], setting: Setting) -> dict[str, Any]:
    return reduce(merge_configs, starmap(parse_override, setting.items()), base_values)


def _pin_test_scenes(grid_keys: Iterable[str], baseline: Config) -> dict[str, Any]:
    """Test scenes default to `data.scenes`. Return overrides that fix its grid keys at the baseline's values."""
    prefixes = tuple(f"{key}." for key in grid_keys)
    scenes = baseline.data.get_held_out_scene_settings().model_dump(mode="json")
    pinned = {name: value for name, value in scenes.items() if f"data.scenes.{name}.".startswith(prefixes)}
    return {"data": {"test_scenes": pinned}} if pinned else {}


def _build_cell(setting: Setting, values: dict[str, Any], seed_count: int, sweep_directory: Path) -> Cell:
    config = validate_config(values)
    name = format_directory_name(setting)
    runs = []
    for seed in range(config.seed, config.seed + seed_count):
        tracking = {"group": config.tracking.group or sweep_directory.resolve().name, "name": f"{name}/seed{seed}"}
        run_values = merge_configs(values, {"seed": seed, "tracking": tracking})
        runs.append(Run(sweep_directory / name / f"seed{seed}", run_values, validate_config(run_values).resolved()))
    return Cell(setting, runs)


def _describe_test(config: Config) -> dict[str, Any]:
    """The settings that determine the test examples and how they are scored."""
    data = config.data.model_dump(mode="json")
    test_data = {key: data[key] for key in ("test_count", "array", "noise")} | {
        "test": data["test"] or data["valid"] or ["held out of", data["train"]],
        "test_scenes": config.data.get_held_out_scene_settings().model_dump(mode="json"),
    }
    return {"data": test_data, "normalizer": config.normalizer}


def _check_same_test(config: Config, baseline: Config) -> None:
    if differences := find_differences(_describe_test(baseline), _describe_test(config)):
        key = differences[0][0]
        is_derived_split = key == "data.test" and config.data.test is None
        hint = "Set data.test" if is_derived_split else "Give it one value, and vary it with 'jointnet evaluate'"
        raise UserError(f"{key}: differs from the baseline's, but all cells must share one test. {hint}.")


def _check_can_be_rescored(run: Run) -> None:
    """Without its checkpoint, a finished run would be trained again instead of only tested again."""
    if run.config.trainer["max_steps"] and not (run.directory / CHECKPOINT_FILENAME).is_file():
        raise UserError(
            f"{run.directory}: its scores use earlier metric definitions than a new run's, and it has no "
            f"{CHECKPOINT_FILENAME} to test again. Choose another --out."
        )


def _check_cells(cells: Sequence[Cell], overrides: Overrides) -> None:
    pending_directories = {run.directory for run in list_pending_runs(cells)}
    varied_terms = find_varied_terms([cell.config for cell in cells])
    if any(key.partition(".")[0] in ("model", "init") for key in cells[0].setting):
        overrides = [
            (key, value) for key, value in overrides if not key.startswith("loss")
        ]  # May suit only some cells.
    corpus = Corpus(cells[0].config.data)
    digests = []
    for cell in cells:
        with _attribute_errors(cell.setting):
            check_model_overrides(cell.config, list(cell.setting.items()))
            if corpus.settings != cell.config.data:
                corpus = Corpus(cell.config.data)
            for run in cell.runs:
                check_run_directory(run.directory, run.config, corpus)
                if run.directory in pending_directories and run.is_finished:
                    _check_can_be_rescored(run)
            if pending_directories:
                prepared_run = prepare_run(cell.config, cell.runs[0].directory, corpus, overrides)
                digests.append(digest_effective_config(prepared_run, varied_terms))
    if pending_directories:
        check_keys_have_effect([cell.setting for cell in cells], digests)


def plan_cells(
    base_values: dict[str, Any],
    settings: Sequence[Setting],
    seed_count: int,
    sweep_directory: Path,
    overrides: Overrides = (),
) -> list[Cell]:
    """Return a checked cell per setting, of which the first is the baseline. Nothing is written.

    `base_values` is a stacked config, whose seed is each cell's first. `overrides` are the explicit options in it.
    """
    with _attribute_errors(settings[0]):
        baseline = validate_config(_apply_setting(base_values, settings[0])).resolved()
    pinned_scenes = _pin_test_scenes(settings[0], baseline)
    cells = []
    for setting in settings:
        with _attribute_errors(setting):
            values = merge_configs(_apply_setting(base_values, setting), pinned_scenes)
            cells.append(_build_cell(setting, values, seed_count, sweep_directory))
            _check_same_test(cells[-1].config, cells[0].config)
    _check_cells(cells, overrides)
    return cells
