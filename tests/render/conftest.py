import pytest

from panoweave.render.backends.opencv import OpenCvBackend


@pytest.fixture(params=["opencv", "torch-cpu", "torch-cuda"])
def backend(request):
    if request.param == "opencv":
        return OpenCvBackend()
    torch = pytest.importorskip("torch")
    from panoweave.render.backends.pytorch import TorchBackend

    if request.param == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return TorchBackend(request.param.removeprefix("torch-"))
