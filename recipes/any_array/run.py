"""Train the any-array model from scratch, into OUT/final/model. Running the command again resumes."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.utils.job_queue import Command, run_job_queues
from recipes.any_array.tables import add_data_arguments, make_data_options, write_tables
from recipes.common import make_stage_init_options, make_train_command, make_training_parser

RECIPE_DIRECTORY = Path(__file__).parent


def main() -> None:
    parser = make_training_parser(__doc__, "any_array")
    add_data_arguments(parser)
    arguments, overrides = parser.parse_known_args()
    runs = arguments.out
    write_tables(arguments.speech, runs)

    def make_run(name: str, table_name: str, *options: str) -> Command:
        configs = [RECIPE_DIRECTORY / "data.yaml", RECIPE_DIRECTORY / f"{name}.yaml"]
        data_options = make_data_options(runs / table_name, arguments.noise)
        return make_train_command(runs / name, *configs, *data_options, *options, *overrides)

    run_job_queues([make_run("localizer", "pieces.csv")], [make_run("extractors", "pieces.csv")])
    run_job_queues(
        [
            make_run("joint", "pieces.csv", *make_stage_init_options(runs, "localizer", "extractors")),
            make_run("tuned", "sentences.csv", f"--init={runs / 'joint'}"),
            make_run("final", "sentences.csv", f"--init={runs / 'tuned'}"),
        ]
    )


if __name__ == "__main__":
    main()
