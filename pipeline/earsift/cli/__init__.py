"""The command line: it parses arguments, calls the Python API, and converts errors to exit codes."""

import atexit
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from earsift.cli.commands import earsift_command
from earsift.errors import EarsiftError, UsageError, describe_error
from earsift.process_settings import SINGLE_THREAD_ENVIRONMENT
from earsift.redaction import redact
from earsift.text import escape_unprintable

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2


def main() -> None:
    """Run the command in `sys.argv`, and exit with its exit code."""
    # BLAS reads its thread count when NumPy is imported.
    os.environ |= {name: str(value) for name, value in SINGLE_THREAD_ENVIRONMENT.items()}
    # Garbage collection during imports and at exit would each take a tenth of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(earsift_command.main(prog_name="earsift", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_EXIT_USAGE_ERROR)
    except click.ClickException as error:
        _exit_with_error(_EXIT_USAGE_ERROR, error.format_message())
    except UsageError as error:
        _exit_with_error(_EXIT_USAGE_ERROR, str(error))
    except EarsiftError as error:
        _exit_with_error(_EXIT_FAILURE, str(error))
    except click.Abort:
        _exit_with_error(_EXIT_FAILURE, "interrupted; with a store, the next run resumes from here")
    except Exception as error:
        logging.getLogger(__name__).debug("unhandled exception", exc_info=True)
        message = f"{type(error).__name__}: {describe_error(error)} (--verbose logs the traceback)"
        _exit_with_error(_EXIT_FAILURE, message)


def _exit_with_error(exit_code: int, message: str) -> NoReturn:
    single_line = " ".join(message.splitlines())
    click.echo(f"earsift: {escape_unprintable(redact(single_line))}", err=True)
    sys.exit(exit_code)
