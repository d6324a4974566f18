"""Say what any exception in a worker means for the user."""

from pathlib import Path

from tune_magics.errors import TuneError, disk_full_error, is_disk_full
from tune_magics.planning.llama import install_advice


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def explain(error: Exception, folder: Path, log_file: Path) -> TuneError:
    if isinstance(error, TuneError):
        return error
    if is_disk_full(error):
        return disk_full_error(folder)
    if is_out_of_memory(error):
        return TuneError(
            "The device ran out of memory.",
            "Choose a smaller model, --tuning qlora or a lower --max-length, or close what else uses it.",
        )
    if "shared library" in str(error).lower() and "llama" in str(error):
        return TuneError(
            f"llama-cpp-python is installed but cannot start: {str(error)[-200:]}",
            f"Remove it with pip uninstall llama-cpp-python. {install_advice()}",
        )
    first_line = next(iter(str(error).strip().splitlines()), "")[:300]
    return TuneError(
        f"The worker failed: {type(error).__name__}: {first_line}", f"The traceback is in {log_file}"
    )
