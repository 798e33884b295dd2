"""The paths of the files that are written for one panorama, and their validation."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from panoweave.errors import UsageError
from panoweave.output.paths import add_path_number, check_output_directory, check_output_path
from panoweave.output.registry import check_format
from panoweave.record import Record

OutputKind: TypeAlias = Literal["output", "project", "layers", "report"]  # "output" is the image; also `--json` keys


class OutputPaths(Record):
    """The requested outputs of one panorama."""

    paths: dict[OutputKind, Path]
    derived_kinds: frozenset[OutputKind] = frozenset()  # kinds whose path the user did not specify
    needs_metrics: bool = False  # a report computes quality metrics regardless

    def add_panorama_number(self, panorama_number: int) -> "OutputPaths":
        """Return the paths for the 1-based `panorama_number`. Only the first has the report, which covers all."""
        paths = {kind: add_path_number(path, panorama_number) for kind, path in self.paths.items()}
        paths.pop("report", None)
        return self if panorama_number == 1 else OutputPaths(paths, frozenset(paths))

    def check_writable(self, input_paths: Iterable[Path], force: bool) -> None:
        """Raise an error if a path has an unsupported suffix, is in `input_paths` or may not be replaced."""
        if "output" in self.paths:
            check_format(self.paths["output"])
        if "project" in self.paths:
            from panoweave.interchange.project import validate_project_suffix

            validate_project_suffix(self.paths["project"])
        if "report" in self.paths and self.paths["report"].suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"The report path must end in .html, not {self.paths['report']}.")
        for kind, path in self.paths.items():
            if kind == "layers":  # layer files are checked once their names are known
                check_output_directory(path)
            else:
                check_output_path(
                    path,
                    input_paths=input_paths,
                    force=force,
                    is_derived=kind in self.derived_kinds,
                    skip_tile_directory=kind == "report",
                )
