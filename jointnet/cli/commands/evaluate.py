"""Score each stage and the whole model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from jointnet.cli.loading import load_model
from jointnet.cli.options import ARRAY_HELP, MODEL_HELP, add_output_argument, add_plugin_argument
from jointnet.cli.printing import print_evaluation, print_tables
from jointnet.cli.process import configure_process
from jointnet.utils.errors import UserError

if TYPE_CHECKING:
    from jointnet.cli.evaluate_options import Overrides
    from jointnet.data import DataSettings
    from jointnet.inference.model import InferenceModel
    from jointnet.train.config import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a table, a prepared directory, or a config with test data"
    )
    parser.add_argument("--array", help=ARRAY_HELP)
    parser.add_argument(
        "--oracle-directions", action="store_true", help="extract at the true directions, or by the true activity"
    )
    parser.add_argument("--quick", action="store_true", help="without SDR, STOI, PESQ, the oracles and the timing")
    parser.add_argument(
        "--recognizer", help="a Hugging Face name, a directory or another model (default: the model's recognizer)"
    )
    parser.add_argument(
        "--normalizer", metavar="NAME", help="the text normalizer, such as basic, whisper or chime8 (default: standard)"
    )
    parser.add_argument(
        "--protocol", choices=["segments", "continuous"], help="for a prepared corpus (default: all that apply)"
    )
    add_output_argument(parser, "for results.json and report.html")
    add_plugin_argument(parser)


def _load_scored_model(arguments: Namespace, config: Config, overrides: Overrides) -> InferenceModel:
    model = load_model(arguments.model, arguments.recognizer, config.search)
    if model.recognizer is None:
        overrides.refuse_keys(["search", "normalizer"], "the model has no recognizer. Pass --recognizer.")
    return model


def _list_inputs(arguments: Namespace, config_names: list[str], data_paths: list[str]) -> list[str | Path]:
    """What identifies this evaluation for the overwrite policy: the models and the data."""
    from jointnet.bundle import resolve_model

    models = [resolve_model(name).reference for name in (arguments.model, arguments.recognizer) if name is not None]
    configs = [Path(name) if Path(name).is_file() else name for name in config_names]
    return [*models, *configs, *map(Path, data_paths)]


def _evaluate_corpus(arguments: Namespace, config: Config, overrides: Overrides) -> None:
    from jointnet.cli.evaluate_options import USED_DATA_KEYS
    from jointnet.data.corpora.sessions import Part
    from jointnet.evaluate.protocols import evaluate_corpus, tabulate_figures

    if arguments.array or arguments.oracle_directions:
        raise UserError("--array, --oracle-directions: a corpus has no directions, and gets its array in 'prepare'.")
    overrides.refuse_keys(["normalizer", *USED_DATA_KEYS], "a corpus is scored by its protocols. Leave it out.")
    parts = [Part.read(Path(path)) for path in arguments.data]
    model = _load_scored_model(arguments, config, overrides)
    inputs = _list_inputs(arguments, [], arguments.data)
    results = evaluate_corpus(model, parts, arguments.out, arguments.protocol, inputs)
    print_tables(tabulate_figures(results["figures"]))
    print(f"Report: {arguments.out / 'report.html'}")


def _build_data_settings(
    arguments: Namespace, settings: DataSettings, tables: list[str], overrides: Overrides
) -> DataSettings:
    if tables:
        overrides.refuse_keys(["data.test"], f"DATA names {tables[0]}. Give one of the two.")
        settings = settings.model_copy(update={"test": tables})
    if array := arguments.array:
        overrides.refuse_keys(["data.array"], "--array is given too. Give one of the two.")
        settings = settings.model_copy(update={"array": array, "test_scenes": settings.test_scenes | {"array": array}})
    overrides.refuse_shadowed_data_keys(settings, arguments.array)
    return settings


def _evaluate_examples(arguments: Namespace, config_names: list[str], config: Config, overrides: Overrides) -> None:
    from jointnet.data import Corpus
    from jointnet.evaluate.run import OUTPUT_FILENAMES, evaluate
    from jointnet.io.outputs import OutputSet

    tables = [name for name in arguments.data if name not in config_names]
    settings = _build_data_settings(arguments, config.data, tables, overrides)
    inputs = _list_inputs(arguments, config_names, settings.test or settings.valid or settings.train or [])
    outputs = OutputSet(arguments.out, "evaluate", inputs, OUTPUT_FILENAMES)
    outputs.check()
    model = _load_scored_model(arguments, config, overrides)
    corpus = Corpus(settings)
    overrides.refuse_inapplicable_data_keys(corpus.get_clips("test"), settings, arguments.array)
    evaluation = evaluate(
        model,
        corpus.make_held_out_batches("test"),
        outputs,
        normalizer=config.normalizer,
        oracle_directions=arguments.oracle_directions,
        thorough=not arguments.quick,
    )
    print_evaluation(evaluation)


def run(arguments: Namespace) -> None:
    from jointnet.cli.evaluate_options import Overrides, refuse_unused_configs
    from jointnet.data.corpora.sessions import SESSIONS_FILENAME
    from jointnet.layers.plugins import import_plugins
    from jointnet.train.config_loader import is_config_name, load_config
    from jointnet.train.run_directory import CONFIG_FILENAME

    configure_process()
    import_plugins(arguments.plugin)
    if (arguments.out / CONFIG_FILENAME).exists():
        raise UserError(f"{arguments.out}: is a run directory, whose results would be lost. Choose another --out.")
    other_data = [name for name in arguments.data if not (Path(name) / SESSIONS_FILENAME).is_file()]
    is_corpus = bool(arguments.protocol) or other_data != arguments.data
    if is_corpus and other_data:
        raise UserError(
            f"{other_data[0]}: not a part of a corpus that 'jointnet prepare' wrote, so it has no protocol. "
            "Name such a part, or score this separately and without --protocol."
        )
    config_names = list(filter(is_config_name, other_data))
    override_pairs = arguments.overrides
    if arguments.normalizer is not None:
        override_pairs = [*override_pairs, ("normalizer", arguments.normalizer)]
    config = load_config(config_names, override_pairs)
    refuse_unused_configs(config_names)
    overrides = Overrides(override_pairs)
    overrides.refuse_training_keys()
    overrides.refuse_unused_search_keys(config.search)
    if is_corpus:
        _evaluate_corpus(arguments, config, overrides)
    else:
        _evaluate_examples(arguments, config_names, config, overrides)
