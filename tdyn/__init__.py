"""See how features form in a transformer as it trains."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that `tdyn --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
