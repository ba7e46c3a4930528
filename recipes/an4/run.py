"""Train the AN4 systems from scratch, score them on the test speakers, and write RESULTS.md.

Two runs execute in parallel, each on half of the cores. Running the command again resumes.
"""

import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.utils.job_queue import Command, run_job_queues
from recipes.an4.results import ARRAYS, DRY_OPTIONS, SYSTEMS, write_results
from recipes.common import AN4_SCENES_CONFIG, format_list_option, make_train_command, make_training_parser

RECIPE_DIRECTORY = Path(__file__).parent
EVALUATION_OPTION_PREFIXES = (
    "--data.scenes",
    "--data.test_scenes",
    "--data.test_count",
    "--data.batch_seconds",
    "--data.noise",
    "--search",
)
"""The overrides that also apply to `jointnet evaluate`, which refuses all others."""


def main() -> None:
    parser = make_training_parser(__doc__, "an4")
    parser.add_argument("an4", type=Path, help="the directory with train.csv and test.csv")
    arguments, overrides = parser.parse_known_args()
    runs = arguments.out
    train_table = arguments.an4 / "train.csv"
    phrase_table = runs / "phrases.csv"

    def make_run(name: str, config_names: list[str], *options: str, with_phrases: bool = True) -> Command:
        """No training run receives the test speakers: it reports on speakers held out of train.csv."""
        configs = [AN4_SCENES_CONFIG, *(RECIPE_DIRECTORY / f"{config_name}.yaml" for config_name in config_names)]
        tables = format_list_option("data.train", [train_table, phrase_table] if with_phrases else [train_table])
        return make_train_command(runs / name, *configs, tables, "--data.test_count=100", *overrides, *options)

    def make_init_options(front_end_run: str, recognizer_run: str) -> list[str]:
        return [f"--init={runs / front_end_run}", f"--stages.recognizer.init={runs / recognizer_run}"]

    def make_evaluation(test_name: str, run_name: str, *options: str) -> Command:
        inputs = [str(runs / run_name), str(AN4_SCENES_CONFIG), f"--data.test={arguments.an4 / 'test.csv'}"]
        evaluation_overrides = [option for option in overrides if option.startswith(EVALUATION_OPTION_PREFIXES)]
        output_option = f"--out={runs / 'test' / test_name}"
        return ["-m", "jointnet", "evaluate", *inputs, "--quick", output_option, *evaluation_overrides, *options]

    start_time = time.monotonic()
    run_job_queues(
        [
            make_run("aligner", ["recognizer", "aligner"], with_phrases=False),
            [str(path) for path in (RECIPE_DIRECTORY / "phrases.py", train_table, runs / "aligner", phrase_table)],
            make_run("recognizer", ["recognizer"], f"--init={runs / 'aligner'}", "--tokens=null"),
        ],
        [make_run("front_end", ["front_end"], with_phrases=False)],
    )
    run_job_queues(
        [make_run("joint", ["joint", "second_half"], *make_init_options("front_end", "recognizer"))],
        [
            make_run(
                "recognizer_longer", ["recognizer", "second_half"], f"--init={runs / 'recognizer'}", "--tokens=null"
            ),
            make_run("front_end_longer", ["front_end", "second_half"], f"--init={runs / 'front_end'}"),
            make_run("apart", [], *make_init_options("front_end_longer", "recognizer_longer"), "--trainer.max_steps=0"),
        ],
    )
    run_job_queues([make_run("wider", ["wider"], f"--init={runs / 'joint'}")])
    evaluations = [make_evaluation("dry", "recognizer_longer", *DRY_OPTIONS)] + [
        make_evaluation(f"{system_name}_{array_name}", system.run_name, *system.options, *condition.options)
        for system_name, system in SYSTEMS.items()
        for array_name, condition in ARRAYS.items()
    ]
    run_job_queues(evaluations[::2], evaluations[1::2])
    with (runs / "minutes.txt").open("a") as file:
        print((time.monotonic() - start_time) / 60, file=file)
    print(write_results(runs))


if __name__ == "__main__":
    main()
