"""The single declaration of all options, from which CLI flags, keywords and project fields are derived."""

import difflib
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from msgspec import Meta, inspect

from panoweave.errors import UsageError
from panoweave.geometry.projection import ProjectionName
from panoweave.geometry.transforms import Motion
from panoweave.record import Record

Auto: TypeAlias = Literal["auto"]
BlendMode: TypeAlias = Literal["multiband", "two-band", "feather", "none"]
InterpolationMode: TypeAlias = Literal["nearest", "linear", "cubic"]
DetectorName: TypeAlias = Literal["corners", "sift", "orb", "mops", "akaze"]
EstimatorName: TypeAlias = Literal["ransac", "ces", "hough", "incremental", "hashing"]
BackendName: TypeAlias = Literal["cpu", "cuda"]
Degrees: TypeAlias = Annotated[float, Meta(ge=-360, le=360)]
_Offset: TypeAlias = Annotated[int, Meta(ge=0)]
_Length: TypeAlias = Annotated[int, Meta(ge=1)]

# An option's group determines which commands accept it and which results a change of it invalidates.
OptionGroup: TypeAlias = Literal["alignment", "view", "image", "run"]

MIN_MEMORY_BYTES = 256 << 20


class InMemoryValue(Record, eq=False):
    """An array or object that was passed instead of the path of an auxiliary file."""

    value: Any
    input_names: tuple[str, ...] = ()  # the paths of the inputs, in the caller's order


def _declare_option(group: OptionGroup, description: str, metavar: str | None = None) -> Meta:
    return Meta(description=description, extra={"group": group, "metavar": metavar})


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The values of all options. Each field is a command-line flag and a keyword of the library."""

    motion: Annotated[
        Auto | Motion, _declare_option("alignment", "motion model: camera rotation, or a transform of a planar subject")
    ] = "auto"
    parallax: Annotated[
        Literal["auto", "off"] | Annotated[int, Meta(ge=0, le=32)],
        _declare_option("alignment", "mesh cell count along each photo's local warp", "auto|off|N"),
    ] = "auto"
    detector: Annotated[Auto | DetectorName, _declare_option("alignment", "feature detector and descriptor")] = "auto"
    estimator: Annotated[
        Auto | EstimatorName, _declare_option("alignment", "robust estimator that rejects outlier matches")
    ] = "auto"
    mask: Annotated[
        tuple[str, ...] | InMemoryValue,
        _declare_option(
            "alignment", "mask of all photos or of PHOTO: black excludes, green includes; repeatable", "[PHOTO=]FILE"
        ),
    ] = ()
    points: Annotated[
        str | InMemoryValue | None, _declare_option("alignment", "control points, as CSV or JSON", "FILE")
    ] = None
    lens: Annotated[
        str | InMemoryValue | None, _declare_option("alignment", "lens file written by `calibrate`", "FILE")
    ] = None
    focal_length: Annotated[
        Annotated[float, Meta(ge=1, le=1e7)] | None, _declare_option("alignment", "replaces the EXIF value", "PIXELS")
    ] = None
    focal_length_35mm: Annotated[
        Annotated[float, Meta(ge=1, le=10_000)] | None,
        _declare_option("alignment", "full-frame equivalent; replaces the EXIF value", "MM"),
    ] = None
    positions: Annotated[
        str | InMemoryValue | None,
        _declare_option("alignment", "initial tile positions: Fiji's TileConfiguration.txt, or CSV", "FILE"),
    ] = None
    max_shift: Annotated[
        Annotated[float, Meta(gt=0, le=10_000)] | None,
        _declare_option("alignment", "largest stage error between adjacent tiles (default: estimated)", "PIXELS"),
    ] = None
    channel: Annotated[
        str | None, _declare_option("alignment", "channel to align on (default: the best one)", "NAME|INDEX")
    ] = None
    georeference: Annotated[
        bool, _declare_option("alignment", "make a north-up map from the photos' GPS; a .tif output is a GeoTIFF")
    ] = False
    cycles: Annotated[bool, _declare_option("alignment", "each input is one imaging cycle of the same slide")] = False
    flat_field: Annotated[str | None, _declare_option("alignment", "measured illumination of the tiles", "FILE")] = None
    dark_field: Annotated[str | None, _declare_option("alignment", "measured dark signal of the tiles", "FILE")] = None
    tuner: Annotated[
        str, _declare_option("alignment", "network that selects matching settings; `train` writes FILE", "on|off|FILE")
    ] = "on"

    projection: Annotated[Auto | ProjectionName, _declare_option("view", "projection of the output image")] = "auto"
    yaw: Annotated[Degrees, _declare_option("view", "rotate the view to the right", "DEGREES")] = 0.0
    pitch: Annotated[Degrees | None, _declare_option("view", "rotate the view up", "DEGREES")] = None
    roll: Annotated[Degrees, _declare_option("view", "rotate the view clockwise", "DEGREES")] = 0.0
    reference: Annotated[
        str | None, _declare_option("alignment", "photo that stays unwarped; the others are aligned to it", "PHOTO")
    ] = None
    crop: Annotated[
        Literal["auto", "inside", "none"] | tuple[_Offset, _Offset, _Length, _Length],
        _declare_option("view", "`inside` is the largest fully covered rectangle", "auto|inside|none|X,Y,W,H"),
    ] = "auto"
    aspect: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        _declare_option("view", "aspect ratio of the crop, such as 3:1 or 1.5", "W:H"),
    ] = None
    fov: Annotated[
        Annotated[float, Meta(gt=0, le=360)] | None,
        _declare_option("view", "horizontal field of view, around the center of view", "DEGREES"),
    ] = None
    boundary_warp: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _declare_option("view", "bend the outline toward a rectangle; 0 never bends it", "0..1"),
    ] = None
    scale: Annotated[
        Annotated[float, Meta(gt=0, le=16)] | None,
        _declare_option("view", "output size, relative to full resolution", "X"),
    ] = None
    width: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None, _declare_option("view", "width of the output image", "PIXELS")
    ] = None

    exposure: Annotated[
        Literal["auto", "gain", "off"],
        _declare_option("image", "compensate exposure, white balance and vignetting; `gain`: also for stage tiles"),
    ] = "auto"
    moving_objects: Annotated[
        Literal["auto", "all"], _declare_option("image", "show a moving object at most once, or `all` its instances")
    ] = "auto"
    blend: Annotated[Auto | BlendMode, _declare_option("image", "blending method at seams")] = "auto"
    interpolation: Annotated[InterpolationMode, _declare_option("image", "resampling kernel")] = "cubic"
    depth: Annotated[
        Literal["auto", "8", "16", "float"],
        _declare_option("image", "bits per channel; `float` is linear, and HDR for exposure brackets"),
    ] = "auto"
    fill: Annotated[
        Literal["none", "fast", "neural"], _declare_option("image", "inpaint the pixels that no photo covers")
    ] = "none"
    fill_model: Annotated[
        str | None, _declare_option("image", "diffusion model for `--fill neural`: a hub name or a directory", "MODEL")
    ] = None
    fill_prompt: Annotated[str | None, _declare_option("image", "prompt for a text-conditioned model", "TEXT")] = None
    nadir: Annotated[str | None, _declare_option("image", "logo or patch to put over the tripod", "IMAGE")] = None
    nadir_radius: Annotated[
        float, Meta(ge=1, le=60), _declare_option("image", "angular radius of the --nadir image", "DEGREES")
    ] = 20.0
    strip_metadata: Annotated[bool, _declare_option("image", "omit time, camera, author and location")] = False
    strip_location: Annotated[bool, _declare_option("image", "omit the GPS position and the compass heading")] = False
    tiff_compression: Annotated[
        Literal["deflate", "jpeg"], _declare_option("image", "`deflate` is lossless; `jpeg` writes a lossy pyramid")
    ] = "deflate"
    quality: Annotated[int, Meta(ge=1, le=100), _declare_option("image", "quality of lossy formats", "1-100")] = 92

    jobs: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, _declare_option("run", "thread count (default: one per core)", "N")
    ] = None
    memory: Annotated[str, _declare_option("run", "memory budget, such as 800M or 4G", "SIZE")] = "2G"
    cluster: Annotated[str | None, _declare_option("run", "Dask scheduler address, or `local`", "ADDRESS")] = None
    backend: Annotated[
        BackendName, _declare_option("run", "device that resamples and blends; `cuda` needs PyTorch")
    ] = "cpu"
    force: Annotated[bool, _declare_option("run", "replace existing files")] = False

    def __post_init__(self) -> None:
        if self.scale and self.width:
            raise UsageError(f"Give either scale or width, not both (scale={self.scale}, width={self.width}).")
        if self.focal_length and self.focal_length_35mm:
            raise UsageError("Give either focal_length or focal_length_35mm, not both.")
        has_other_view = self.yaw or self.pitch or self.roll or self.projection not in ("auto", "rectilinear")
        if self.georeference and (has_other_view or self.motion == "rotation"):
            raise UsageError("georeference makes a north-up planar map: omit yaw, pitch, roll, projection and motion.")
        if self.georeference and self.boundary_warp:
            raise UsageError("boundary_warp displaces the pixels of a map: omit it or georeference.")
        if self.memory_bytes < MIN_MEMORY_BYTES:
            raise UsageError(f"memory must be at least {MIN_MEMORY_BYTES >> 20}M, not {self.memory}.")

    @property
    def memory_bytes(self) -> int:
        size_match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) ?([KMGT]?)I?B?", self.memory.strip().upper())
        if not size_match:
            raise UsageError(f"memory must be a size such as 800M or 4G, not {self.memory!r}.")
        return int(float(size_match[1]) * 1024 ** " KMGT".index(size_match[2] or " "))

    @property
    def content_options(self) -> dict[str, Any]:
        """The values of the options that determine the content of an output image, by option name."""
        return self.get_group_values("alignment", "view", "image") | {"backend": self.backend}

    def replace_values(self, **changes: Any) -> Self:
        """Return a copy with `changes` validated and applied. Values may be typed or command-line strings."""
        values = msgspec.structs.asdict(self)
        if {"scale", "width"} & changes.keys():
            values["scale"] = values["width"] = None
        for name, value in changes.items():
            if name not in values:
                close_matches = difflib.get_close_matches(name, values, 1)
                suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
                raise UsageError(f"Unknown option {name!r}.{suggestion}")
            values[name] = _parse_option_value(name, value)
        return type(self)(**values)

    def get_group_values(self, *groups: OptionGroup) -> dict[str, Any]:
        """Return the values of the options in `groups`, by option name."""
        return {name: getattr(self, name) for name in get_option_names(*groups)}


def get_option_names(*groups: OptionGroup) -> list[str]:
    return [name for name in Options.__struct_fields__ if get_option_metadata(name)["group"] in groups]


def get_option_metadata(name: str) -> dict[str, Any]:
    """Return the `group`, `metavar` and `description` entries of the option `name`."""
    metadata = Options.__annotations__[name].__metadata__[-1]
    return {**metadata.extra, "description": metadata.description}


def get_option_choices(name: str) -> list[str]:
    """Return the string literals that the option `name` accepts; empty if there are none."""

    def collect_literals(annotation: Any) -> list[str]:
        if isinstance(annotation, str):
            return [annotation]
        return [literal for argument in getattr(annotation, "__args__", ()) for literal in collect_literals(argument)]

    return collect_literals(Options.__annotations__[name])


def _parse_auxiliary_input(name: str, value: Any) -> Any:
    """Return the path or paths in `value` as text, and any other value as an `InMemoryValue`."""
    if name == "mask":
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if all(isinstance(item, str | os.PathLike) for item in items):
            return tuple(map(os.fspath, items))
    value = _convert_to_builtin(value)
    return value if isinstance(value, str | InMemoryValue | None) else InMemoryValue(value)


def _parse_option_value(name: str, value: Any) -> Any:
    if name in ("mask", "points", "lens", "positions"):
        return _parse_auxiliary_input(name, value)
    value_text = "an array" if getattr(value, "ndim", 0) else repr(value)
    if name in ("memory", "reference", "depth", "channel"):
        value = value if value is None else str(value)
    elif name == "crop" and isinstance(value, list | tuple | str) and (not isinstance(value, str) or "," in value):
        items = value.split(",") if isinstance(value, str) else value
        value = [item.strip() if isinstance(item, str) else _convert_to_builtin(item) for item in items]
    elif name == "aspect" and isinstance(value, str):
        width, separator, height = value.partition(":")
        with suppress(ValueError, ZeroDivisionError):
            value = float(width) / float(height if separator else 1)
    elif get_option_choices(name) and isinstance(value, str):
        value = int(value) if value.isdecimal() and len(value) < 20 else value.lower()
    elif isinstance(value, str) and name in ("scale", "yaw", "pitch", "roll", "max_shift", "fov", "boundary_warp"):
        with suppress(ValueError):
            value = float(value)  # unlike JSON, accepts ".5" and "+20"
    try:
        return msgspec.convert(_convert_to_builtin(value), Options.__annotations__[name], strict=False)
    except msgspec.ValidationError:
        accepted_values = get_option_choices(name) + _describe_type(inspect.type_info(Options.__annotations__[name]))
        hint = f"{'Choose from' if get_option_choices(name) else 'Give'} {', '.join(accepted_values)}"
        raise UsageError(f"{name} cannot be {value_text}. {hint}.") from None


def _describe_type(type_info: inspect.Type) -> list[str]:
    """Return descriptions of the values that `type_info` accepts, excluding string literals."""
    match type_info:
        case inspect.Metadata(type=inner_type) | inspect.VarTupleType(item_type=inner_type):
            return _describe_type(inner_type)
        case inspect.UnionType(types=member_types):
            return [description for member_type in member_types for description in _describe_type(member_type)]
        case inspect.IntType() | inspect.FloatType():
            number_text = "an integer" if isinstance(type_info, inspect.IntType) else "a number"
            lower_bound_text = f"from {type_info.ge}" if type_info.gt is None else f"above {type_info.gt},"
            return [f"{number_text} {lower_bound_text} {'up' if type_info.le is None else f'up to {type_info.le}'}"]
        case inspect.TupleType():
            return ["X,Y,W,H in pixels"]
        case inspect.BoolType():
            return ["True or False"]
        case inspect.StrType():
            return ["text or a path"]
    return []


def _convert_to_builtin(value: Any) -> Any:
    """Convert a path or a NumPy scalar to the equivalent built-in type."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value
