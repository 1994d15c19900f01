"""Frameworks are extras, and a missing one gives an error that names its extra."""

from importlib import import_module


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise missing_extra(extra, error) from error


def missing_extra(extra: str, cause: ImportError) -> ImportError:
    return type(cause)(
        f"lastgood.{extra} cannot import its framework: {cause}. Install lastgood with its "
        f'"{extra}" extra, lastgood[{extra}].',
        name=cause.name,
    )
