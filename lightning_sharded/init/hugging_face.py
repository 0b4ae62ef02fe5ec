"""Telling Hugging Face's objects without importing its libraries."""


def inherits_from(value: object, package: str, *class_names: str) -> bool:
    """Whether the value is an instance of one of the package's classes with these names."""
    return any(
        kind.__name__ in class_names and kind.__module__.startswith(f"{package}.")
        for kind in type(value).__mro__
    )


def is_pretrained_model(value: object) -> bool:
    """Whether it is a model of the transformers package, or of a subclass."""
    return inherits_from(value, "transformers", "PreTrainedModel")


def is_diffusers_model(value: object) -> bool:
    """Whether it is a model of the diffusers package that has a config, or of a subclass."""
    return all(inherits_from(value, "diffusers", name) for name in ("ModelMixin", "ConfigMixin"))
