"""One folder for each model family. Its `KINDS` are the stages that a pipeline can name."""

import importlib
import pkgutil

from triton_omni.protocol.kinds import Catalog


def catalog() -> Catalog:
    families = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return {
        f"{family}.{role}": kind
        for family in families
        for role, kind in importlib.import_module(f"{__name__}.{family}").KINDS.items()
    }
