"""`DataLoader`, which takes the place of PyTorch's. Importing this package imports torch."""

import loader.interop.torch  # noqa: F401 (which explains what to install)
