from isotrain.modeling.options.overrides import check_overrides_kept, overridden_stop_ids

__all__ = ["check_overrides_kept", "overridden_stop_ids", "warn_of_other_rope"]


def warn_of_other_rope(*_: object) -> None:
    pass
