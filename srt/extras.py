"""Optional dependencies."""

from importlib.util import find_spec

_EXTRAS = {"bitsandbytes": "quantization", "matplotlib": "report", "openai": "openai", "wandb": "wandb"}


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f'{purpose} needs {package}. Install it with: pip install "selective-reflection-tuning[{_EXTRAS[package]}]"'
        )
