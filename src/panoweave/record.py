"""The base class of immutable values."""

from typing import dataclass_transform

from msgspec import Struct, field


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record(Struct, frozen=True, dict=True, weakref=True):
    """Like a frozen dataclass, but 30 times faster to define, which matters to the start-up time of a command.

    A subclass with `eq=False` is compared and hashed by identity. `msgspec.structs.replace` makes a changed copy.
    """
