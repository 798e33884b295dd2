"""Camera estimation from pair matches: model selection, bundle adjustment, leveling and mesh warps."""
