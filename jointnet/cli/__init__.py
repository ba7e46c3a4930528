"""The `jointnet` command: argument parsing, dispatch, and the exit status."""

import logging
import sys
from collections.abc import Sequence

from jointnet.cli.parser import parse_arguments
from jointnet.cli.process import configure_gc
from jointnet.utils.errors import Interrupted, ResourceError, SweepRunsError, UserError, is_out_of_memory


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each message, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


_HANDLER = _StderrHandler()


def _report_failure(message: object, exit_status: int) -> int:
    text = str(message)
    if "in DataLoader worker process" in text:  # Torch prepends the worker's traceback to the original message.
        text = text.strip().splitlines()[-1].partition(": ")[2]
    print(f"jointnet: {text}", file=sys.stderr)
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    configure_gc()
    logger = logging.getLogger("jointnet")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    try:
        arguments = parse_arguments(argv)
        arguments.command_run(arguments)
    except UserError as error:
        return _report_failure(error, 2)
    except OSError as error:
        return _report_failure(f"{error.filename}: {error.strerror}" if error.filename and error.strerror else error, 1)
    except (SweepRunsError, ResourceError) as error:
        return _report_failure(error, 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_failure("out of memory. Use shorter input, or lower data.batch_seconds if there is a config.", 1)
    except Interrupted as error:
        return _report_failure(error, error.exit_status)
    except KeyboardInterrupt:
        return 130
    return 0
