from guarded.testing import held_back

__all__ = ["held_back"]
