import numpy as np
import pytest

from panoweave.alignment.leveling.planar import _estimate_upright_similarity


@pytest.mark.filterwarnings("error")
def test_upright_similarity_ignores_a_photo_at_the_horizon():
    quarter_turn, horizon_pose = np.array([[0.0, -2, 0], [2, 0, 0], [0, 0, 1]]), np.diag([1.0, 1, -1])
    similarity = _estimate_upright_similarity(np.array([horizon_pose, quarter_turn, horizon_pose]))
    assert similarity @ quarter_turn == pytest.approx(np.eye(3))
