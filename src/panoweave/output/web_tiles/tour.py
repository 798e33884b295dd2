"""Offline HTML panorama viewer: NAME.html with tiles in NAME_files. It requires no server or network."""

import json
import os
import re
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.tiled_image import TiledImage
from panoweave.output.paths import get_tile_directory, write_tile_directory
from panoweave.output.settings import EncoderSettings
from panoweave.output.web_tiles import cubemap, deepzoom
from panoweave.output.web_tiles.deepzoom import WEB_TILE_OVERLAP, WEB_TILE_SIZE
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically

_SCRIPT_MODULES = ("cameras.js", "tiles.js", "gestures.js", "viewer.js", "tour.js")  # in dependency order


def write_image(image: TiledImage, path: Path, settings: EncoderSettings, executor: Executor) -> None:
    """Write a cubemap viewer for a 360° panorama, or a planar viewer for any other image."""
    is_spherical = image.canvas.wraps_horizontally and not image.alignment.is_planar
    write_tiles = _write_cubemap_tiles if is_spherical else _write_planar_tiles
    with (
        write_atomically(path, force=settings.force) as page_path,
        write_tile_directory(path, settings.force) as directory,
    ):
        viewer_config = write_tiles(image, path, directory, settings, executor)
        viewer_config["directory"] = quote(os.fsencode(get_tile_directory(path).name)) + "/"
        page_path.write_bytes(_build_page(path.stem, viewer_config).encode(errors="replace"))


def _write_planar_tiles(
    image: TiledImage, path: Path, directory: Path, settings: EncoderSettings, executor: Executor
) -> dict[str, Any]:
    deepzoom.write_image(image, descriptor_path := directory / "picture.dzi", settings, executor, path)
    size = image.canvas.size
    url_template = f"{get_tile_directory(descriptor_path).name}/%l/%x_%y.jpg"
    max_level = (max(size) - 1).bit_length()
    return {
        "size": size,
        "tile": WEB_TILE_SIZE,
        "overlap": WEB_TILE_OVERLAP,
        "urlTemplate": url_template,
        "maxLevel": max_level,
    }


def _write_cubemap_tiles(
    image: TiledImage, path: Path, directory: Path, settings: EncoderSettings, executor: Executor
) -> dict[str, Any]:
    cubemap.write_image(image, descriptor_path := directory / "picture.cube.json", settings, executor, path)
    descriptor = json.loads(descriptor_path.read_bytes())
    layout = descriptor["multiRes"]
    return {
        "sphere": True,
        "size": [layout["cubeResolution"]] * 2,
        "tile": layout["tileResolution"],
        "urlTemplate": "{basePath}{path}.{extension}".format(**layout),
        "maxLevel": layout["maxLevel"],
        "pitches": [descriptor.get("minPitch", -90), descriptor.get("maxPitch", 90)],
    }


def _build_page(title: str, viewer_config: dict[str, Any]) -> str:
    """Return the viewer HTML. Scripts are inlined because browsers cannot import modules from file:// URLs."""

    def read_asset(name: str) -> str:
        return (files(__package__) / "viewer" / name).read_text("utf-8")

    return Template(read_asset("tour.html")).substitute(
        software=SOFTWARE_NAME,
        title=escape(title),
        style=read_asset("viewer.css"),
        scene=escape(json.dumps(viewer_config)),
        script=re.sub(r"(?m)^import .*\n", "", "\n".join(map(read_asset, _SCRIPT_MODULES))),
    )
