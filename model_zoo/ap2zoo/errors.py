"""Errors about models. Those about data and bundles are in `ap2serve.errors`."""

from ap2serve.errors import Ap2Error


class ModelError(Ap2Error):
    """A model cannot be traced, has no rule for a layer, or disagrees with its export."""

    code = "invalid_model"
