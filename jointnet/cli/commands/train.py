"""Train, test and export; run again to resume."""

from argparse import ArgumentParser, Namespace

from jointnet.cli.options import add_config_arguments, add_output_argument
from jointnet.cli.printing import print_evaluation
from jointnet.cli.process import configure_process, raise_on_stop_signals, suppress_lightning_info_logs


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add_output_argument(parser, "the run directory")


@raise_on_stop_signals()
def run(arguments: Namespace) -> None:
    from jointnet.train.config_loader import load_config

    config = load_config(arguments.configs, arguments.overrides)
    from jointnet.train.run import train

    configure_process()
    suppress_lightning_info_logs()
    if evaluation := train(config, arguments.out, arguments.overrides):
        print_evaluation(evaluation)
        print(f"Model:  {arguments.out / 'model'}")
