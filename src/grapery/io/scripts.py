"""Models that a user's Python file defines, named as FILE.py:NAME. The file is run, as Python would run it."""

import importlib
import inspect
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from grapery.core.errors import InputError
from grapery.core.hints import use_argument_syntax
from grapery.core.user_functions import get_signature
from grapery.core.validation import MissingDiscountError
from grapery.io.files import parse_script_reference, require_file
from grapery.models.equations.specification import EquationModel
from grapery.models.mdp import MDP, tabulate_if_equations
from grapery.models.nonstationary import is_nonstationary, override_discount

_IMPORT_STATE_LOCK = threading.RLock()  # a Dask worker runs several scripts in threads
_ACCEPTED_FORMS = (
    "a gy.MDP, a list of them, a gy.EquationModel, the arguments of gy.MDP.from_equations as a dictionary, or a "
    "function that returns one"
)


def load_script_model(
    path: str, name: str, discount: float | None, parameters: Mapping[str, Any], tabulate: bool = True
) -> Any:
    """Run the script, and return the model or the list of models that its variable `name` defines.

    Unless `tabulate`, an `EquationModel` is returned as it is. A dictionary is always an `MDP`.
    """
    with _run_script(path, name, _ACCEPTED_FORMS) as variable:
        model: Any = _build_model(variable, f"{path}:{name}", discount, parameters, MDP.from_equations)
        if isinstance(model, EquationModel) and not tabulate:
            return model
        model = tabulate_if_equations(model)
    if not isinstance(model, MDP) and (callable(model) or not is_nonstationary(model)):
        raise InputError(f"{path}:{name} gives a {type(model).__name__}; it must be {_ACCEPTED_FORMS}")
    return override_discount(model, discount)


def load_equations(
    source: object,
    discount: float | None = None,
    parameters: Mapping[str, Any] | None = None,
    needs_discount: bool = True,
) -> EquationModel:
    """Return the equations of a model or of a script's FILE.py:NAME, without tabulating them.

    Unless `needs_discount`, a script that has no discount gets 1.
    """
    model = source
    if script := parse_script_reference(source):
        with _run_script(*script, _ACCEPTED_FORMS) as variable:
            try:
                model = _build_model(variable, str(source), discount, parameters or {}, EquationModel)
            except MissingDiscountError:
                if needs_discount:
                    raise
                model = _build_model(variable, str(source), 1.0, parameters or {}, EquationModel)
    equations = model.equations if isinstance(model, MDP) else model
    if not isinstance(equations, EquationModel):
        raise InputError(
            f"{source!r:.80} has no equations; pass a gy.EquationModel, a model from gy.MDP.from_equations that was "
            "not saved or changed since, or FILE.py:NAME. For any other model, use evaluate or score"
        )
    if isinstance(model, MDP) and not script:
        model.require_unchanged_equations("simulation")
    return equations.with_discount(discount)


def load_script_policy(path: str, name: str) -> object:
    """Run the script, and return its variable `name`."""
    with _run_script(path, name, "a policy, such as a function of the state") as variable:
        return variable


@contextmanager
def _run_script(path: str, name: str, accepted_forms: str) -> Iterator[object]:
    """Yield the script's variable `name`, while the modules beside the script can still be imported."""
    file = require_file(path)
    with _IMPORT_STATE_LOCK, _isolate_imports(file.resolve().parent), use_argument_syntax("python"):
        namespace = runpy.run_path(str(file), run_name=file.stem)
        if name not in namespace:
            raise InputError(
                f"{file} defines no {name!r}; write {path}:NAME, where NAME is {accepted_forms}"
                f"{_format_candidates(namespace)}"
            )
        yield namespace[name]


def _build_model(
    variable: object,
    reference: str,
    discount: float | None,
    parameters: Mapping[str, Any],
    constructor: Callable[..., object],
) -> object:
    """Return what a script's `variable` defines: its result if it is a function, and `constructor` of a dictionary."""
    model = variable
    if callable(model):
        model = _call_with_parameters(model, reference, discount, dict(parameters))
    elif parameters:
        raise InputError(f"{reference} has no parameter {next(iter(parameters))!r}; make it a function of that")
    if isinstance(model, Mapping):
        arguments = dict(model) if discount is None else {**model, "discount": discount}
        model = _call_with_parameters(constructor, f"from_equations, as {reference} asks for it,", None, arguments)
    return model.with_discount(discount) if isinstance(model, EquationModel) else model


@contextmanager
def _isolate_imports(directory: Path) -> Iterator[None]:
    """Let a script import the current source of the modules in `directory`, and restore the import state afterwards.

    A module that the caller has imported from `directory` is shared, so that its classes keep their identity.
    """
    importlib.invalidate_caches()
    sibling_names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    shadowed = _pop_packages({name for name in sibling_names if _is_shadowed(name, directory)})
    preloaded = set(sys.modules)
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # a .pyc file hides an edit of the same length made within the same second
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        imported = set(sys.modules) - preloaded
        _pop_packages({name for name in imported if directory in _get_import_roots(sys.modules.get(name))})
        sys.modules.update(shadowed)
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = dont_write_bytecode


def _is_shadowed(name: str, directory: Path) -> bool:
    """Return whether a user's module from another directory is loaded as `name`. Libraries cannot be reloaded."""
    if name in sys.stdlib_module_names or name in ("__main__", "grapery"):
        return False
    roots = _get_import_roots(sys.modules.get(name))
    return bool(roots) and not any(root == directory or is_library_directory(root) for root in roots)


def is_library_directory(directory: Path) -> bool:
    return directory.name in ("site-packages", "dist-packages")


def _get_import_roots(module: ModuleType | None) -> list[Path]:
    """Return the directories that hold a top-level module or package. A namespace package can have several."""
    spec = getattr(module, "__spec__", None)
    if spec is None or "." in spec.name:
        return []
    locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(location).parent.resolve() for location in locations]


def _pop_packages(names: set[str]) -> dict[str, ModuleType]:
    """Remove these top-level modules and their submodules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def _format_candidates(namespace: Mapping[str, Any]) -> str:
    """Return a sentence that lists the script's models and functions, or "" if it has none."""

    def is_candidate(value: object) -> bool:
        is_local_function = inspect.isfunction(value) and value.__module__ == namespace["__name__"]
        return is_local_function or isinstance(value, MDP | EquationModel)

    names = [name for name, value in namespace.items() if is_candidate(value)]
    return f". It has {', '.join(names)}" if names else ""


def _call_with_parameters(
    function: Callable[..., Any], function_name: str, discount: float | None, arguments: dict[str, Any]
) -> Any:
    """Return `function(**arguments)`, with `discount` if the function has that parameter."""
    signature = get_signature(function)
    if discount is not None and "discount" in signature.parameters:
        arguments["discount"] = discount
    try:
        signature.bind(**arguments)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise InputError(f"{function_name} cannot be called ({error}); its parameters are: {accepted}") from None
    return function(**arguments)
