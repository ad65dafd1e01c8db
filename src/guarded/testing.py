from guarded.records.verdict import held_back

__all__ = ["held_back"]
