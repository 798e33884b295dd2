"""The stage sequence, with one call per stage. Converts `Options` to the settings of each stage."""
