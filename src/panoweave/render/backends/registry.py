"""Selection of the render backend from the value of `--backend`."""

from importlib.util import find_spec
from typing import Any

from panoweave.errors import UsageError, format_missing_extra_message
from panoweave.options import BackendName
from panoweave.render.backends.base import RenderBackend
from panoweave.render.backends.opencv import OpenCvBackend


def create_backend(name: BackendName) -> RenderBackend[Any]:
    """Return the backend `name`, or raise `UsageError` if this machine cannot run it."""
    if name == "cpu":
        return OpenCvBackend()
    if not find_spec("torch"):
        raise UsageError(format_missing_extra_message(f"backend={name}", "gpu"))
    import torch

    from panoweave.render.backends.pytorch import TorchBackend

    if not torch.cuda.is_available():
        raise UsageError(
            f"backend={name} requires an NVIDIA GPU, but PyTorch {torch.__version__} finds none. "
            "Install its driver and a CUDA build of PyTorch, or use backend=cpu."
        )
    return TorchBackend(name)
