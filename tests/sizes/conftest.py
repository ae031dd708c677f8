from tests.families.conftest import folder, model_of

__all__ = ["folder", "model_of"]
