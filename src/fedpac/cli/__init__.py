"""The `fedpac` command. It imports torch only once a command runs."""

import io
import os
import re
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from fedpac.cli.commands import app
from fedpac.cli.export import export
from fedpac.cli.inspect import inspect
from fedpac.cli.keys import keys
from fedpac.cli.predict import predict
from fedpac.errors import FedPACError, InputError

BAD_INPUT = 2
FAILED = 1

app.command(predict, sort_key=4)
app.command(inspect, sort_key=5)
app.command(export, sort_key=8)
app.command(keys, sort_key=9)
app.command("fedpac.cli.bounds:app", name="bounds", help="Evaluate one of the paper's statements.", sort_key=6)


def _fail(error: BaseException, status: int) -> int:
    cause = "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
    message = " ".join([cause, *getattr(error, "__notes__", ())])
    # An error that starts with a Python keyword's name is about the flag of that name.
    text = re.sub(r"^[a-z]+(_[a-z]+)+\b", lambda name: "--" + name[0].replace("_", "-"), message)
    print(f"fedpac: {text}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show is no error.
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError) as error:
        return _fail(error, BAD_INPUT)
    except FedPACError as error:
        return _fail(error, FAILED)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. The files are written by now.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except KeyboardInterrupt as error:
        return _fail(error, FAILED)
