"""The course's notebooks and sample data, and the models that they use."""

from pathlib import Path

# The wheel carries them in the package. A checkout has them at its top.
PACKAGED = Path(__file__).parents[1] / "course"
COURSE = PACKAGED if PACKAGED.is_dir() else Path(__file__).parents[2] / "notebooks"
COURSE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")


def sample_files() -> list[Path]:
    files = (path for path in sorted((COURSE / "data").rglob("*")) if path.is_file())
    return [path for path in files if not any(part[0] == "." for part in path.relative_to(COURSE).parts)]
