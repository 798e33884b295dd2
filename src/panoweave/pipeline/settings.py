"""Conversion of `Options` to the settings of one stage."""

from typing import TypeVar

from panoweave.options import Options
from panoweave.record import Record

Settings = TypeVar("Settings", bound=Record)


def select_settings(options: Options, settings_type: type[Settings]) -> Settings:
    """Return a `settings_type`, with each field set to the option of the same name."""
    return settings_type(**{name: getattr(options, name) for name in settings_type.__struct_fields__})
