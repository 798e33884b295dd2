"""The options as the page presents them: one form control each, and their names in messages."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

from msgspec import inspect

from panoweave.errors import UsageError, format_missing_extra_message
from panoweave.options import OptionGroup, Options, get_option_choices, get_option_metadata

_OMITTED_OPTION_NAMES = ("cycles",)  # it depends on how the command line lists the inputs
_LABELS = {"fov": "Field of view", "tiff_compression": "TIFF compression", "focal_length_35mm": "Equivalent focal"}
_OPTION_PATTERN = re.compile(  # a flag, a keyword with a value, or a snake-case name; never part of a file name
    r"(?<![^\s(])(?:(?P<keyword>[a-z_]+)=|(?P<name>--[a-z0-9-]+|[a-z]+_[a-z0-9_]+)(?![\w/-]|\.\w))"
)
_REMEDIES = {  # for the flags that have no control
    r", or pass them with --photos to keep the alignment": " with “Rescan”",
    r"Use --memory (\w+)": r"Restart the server with a memory limit of \1",
    r"Use --layers\.": "Choose another format.",
    r"Use crop=X,Y,W,H": "Use the Crop tool",
    r"with --points": "with the Points tool",
    r"Give --positions": "Join them with the Points tool",
    r"\.tif or \.dzi": "TIFF",
    r"\.tif, \.ome\.tif or \.ome\.zarr": "TIFF, OME-TIFF or OME-Zarr",
}


@cache
def describe_controls() -> dict[str, dict[str, Any]]:
    """Describe every choice, numeric and boolean option, by name.

    Free-text options are omitted because they could name a file that the client may not read.
    """
    descriptions = {}
    for name in Options.__struct_fields__:
        metadata = get_option_metadata(name)
        widget = _describe_widget(name, _flatten_union(inspect.type_info(Options.__annotations__[name])))
        if widget and metadata["group"] != "run" and name not in _OMITTED_OPTION_NAMES:
            label = _LABELS.get(name, name.replace("_", " ").capitalize())
            descriptions[name] = {
                "name": name,
                "label": label,
                "default": getattr(Options(), name),
                **metadata,
                **widget,
            }
    if not find_spec("torch"):
        descriptions["fill"]["disabledChoices"] = {"neural": format_missing_extra_message("Neural fill", "neural")}
    return descriptions


def validate_editable_options(options: Mapping[str, object], *groups: OptionGroup) -> None:
    """Raise `UsageError` unless every key of `options` has a control in one of `groups`."""
    for name, value in options.items():
        if describe_controls().get(name, {}).get("group") not in groups:
            raise UsageError(f"{name!r} is not an option that this edit can set.")
        if reason := describe_controls()[name].get("disabledChoices", {}).get(value):
            raise UsageError(reason)


def translate_option_names(message: str) -> str:
    """Return `message` with the command-line flags and keywords in it replaced by the names of the page's controls."""

    def replace_name(match: re.Match[str]) -> str:
        name = (match["keyword"] or match["name"]).removeprefix("--").replace("-", "_")
        if name not in describe_controls():
            return match[0]
        return f"“{describe_controls()[name]['label']}”" + " " * bool(match["keyword"])

    for pattern, replacement in _REMEDIES.items():
        message = re.sub(pattern, replacement, message)
    return _OPTION_PATTERN.sub(replace_name, message)


def _describe_widget(name: str, member_types: list[inspect.Type]) -> dict[str, Any] | None:
    if get_option_choices(name):
        return {"widget": "choice", "choices": get_option_choices(name)}
    match member_types[0]:
        case inspect.BoolType():
            return {"widget": "switch"}
        case inspect.IntType(ge=minimum, le=maximum):
            return {"widget": "number", "min": minimum, "max": maximum, "step": 1}
        case inspect.FloatType(ge=minimum, gt=exclusive_minimum, le=maximum):
            return {
                "widget": "number",
                "min": exclusive_minimum if minimum is None else minimum,
                "max": maximum,
                "step": "any",
            }
    return None


def _flatten_union(type_info: inspect.Type) -> list[inspect.Type]:
    if isinstance(type_info, inspect.Metadata):
        return _flatten_union(type_info.type)
    if isinstance(type_info, inspect.UnionType):
        return [member_type for member in type_info.types for member_type in _flatten_union(member)]
    return [type_info]
