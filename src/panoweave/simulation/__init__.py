"""Photos of synthetic scenes with ground-truth cameras, for the demo, tests and benchmarks."""

from panoweave.simulation.flat import extract_tiles, generate_map_image, generate_star_field
from panoweave.simulation.shots import (
    GAMMA,
    SimulatedCapture,
    ViewAngles,
    create_demo_captures,
    create_pinhole_lens,
    generate_column_angles,
    generate_ring_angles,
    generate_row_angles,
    generate_sphere_angles,
    render_linear_image,
    render_photo,
    save_jpeg,
    simulate_captures,
)
from panoweave.simulation.town.landscape import compute_balloon_mask
from panoweave.simulation.town.scene import SyntheticScene, build_town_square

__all__ = [
    "GAMMA",
    "SimulatedCapture",
    "SyntheticScene",
    "ViewAngles",
    "build_town_square",
    "compute_balloon_mask",
    "create_demo_captures",
    "create_pinhole_lens",
    "extract_tiles",
    "generate_column_angles",
    "generate_map_image",
    "generate_ring_angles",
    "generate_row_angles",
    "generate_sphere_angles",
    "generate_star_field",
    "render_linear_image",
    "render_photo",
    "save_jpeg",
    "simulate_captures",
]
