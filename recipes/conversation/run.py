"""Train the conversation model, into OUT/model. Running the command again resumes."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.utils.job_queue import Command, run_job_queues
from recipes.common import make_train_command, make_training_parser

RECIPE_DIRECTORY = Path(__file__).parent


def main() -> None:
    parser = make_training_parser(__doc__, "conversation")
    parser.add_argument("--speech", nargs="+", required=True, help="tables of mono speech")
    parser.add_argument("--noise", nargs="+", required=True, help="noise recordings")
    parser.add_argument("--valid-speakers", nargs="+", required=True, help="each as DIRECTORY_OF_ITS_TABLE/SPEAKER")
    parser.add_argument("--resemblyzer", required=True, help="the wheel of Resemblyzer 0.1.4")
    arguments, overrides = parser.parse_known_args()
    runs = arguments.out
    data = runs / "data"

    def make_script_command(name: str, output_directory: Path, *options: str | Path) -> list[Command]:
        if (output_directory / "model.json").exists() or (output_directory / "valid.csv").exists():
            return []
        return [[str(RECIPE_DIRECTORY / name), *map(str, options), f"--out={output_directory}"]]

    def make_run(name: str, *options: str) -> Command:
        configs = [RECIPE_DIRECTORY / "data.yaml", RECIPE_DIRECTORY / f"{name}.yaml"]
        data_options = [f"--data.{split}={data / split}.csv" for split in ("train", "valid")]
        return make_train_command(
            runs / name, *configs, *data_options, f"--data.noise={data / 'noise'}", *options, *overrides
        )

    sources = [
        "--speech",
        *arguments.speech,
        "--noise",
        *arguments.noise,
        "--valid-speakers",
        *arguments.valid_speakers,
    ]
    voices = ["--voices", arguments.resemblyzer, data / "train.csv"]
    run_job_queues(
        [
            *make_script_command("prepare.py", data, *sources),
            make_run("activity"),
            *make_script_command("assemble.py", runs / "initial", runs / "activity"),
            make_run("extractors", f"--init={runs / 'initial'}"),
            *make_script_command("assemble.py", runs / "model", runs / "extractors", *voices),
        ]
    )


if __name__ == "__main__":
    main()
