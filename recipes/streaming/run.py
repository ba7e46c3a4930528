"""Train the streaming model from scratch, into OUT/joint/model. Running the command again resumes."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.utils.job_queue import Command, run_job_queues
from recipes.common import (
    AN4_SCENES_CONFIG,
    format_list_option,
    make_stage_init_options,
    make_train_command,
    make_training_parser,
)


def main() -> None:
    parser = make_training_parser(__doc__, "streaming")
    parser.add_argument("an4", type=Path, help="AN4's train.csv")
    parser.add_argument("phrases", type=Path, help="phrases.csv of the AN4 recipe")
    parser.add_argument("pieces", type=Path, help="pieces.csv of the any-array recipe")
    parser.add_argument("noise", type=Path, help="a directory of noise recordings")
    arguments, overrides = parser.parse_known_args()
    runs = arguments.out

    def make_run(name: str, extra_table: Path, *options: str) -> Command:
        config = Path(__file__).with_name(f"{name}.yaml")
        tables = format_list_option("data.train", [arguments.an4, extra_table])
        options = (tables, "--data.valid_count=40", "--data.test_count=40", *options, *overrides)
        return make_train_command(runs / name, AN4_SCENES_CONFIG, "streaming", config, *options)

    localizer_run = make_run("localizer", arguments.pieces, f"--data.noise={arguments.noise}")
    run_job_queues(
        [localizer_run, make_run("extractors", arguments.phrases)], [make_run("recognizer", arguments.phrases)]
    )
    init_options = make_stage_init_options(runs, "localizer", "extractors", "recognizer")
    run_job_queues([make_run("joint", arguments.phrases, *init_options)])


if __name__ == "__main__":
    main()
