"""Every public function and class has a numpydoc docstring with an example, which doctest runs."""

import inspect

import pytest

import polycast as pc

MODULES = pc, pc.dynamics, pc.export, pc.machines, pc.report
PUBLIC = {
    f"{module.__name__}.{name}": member
    for module in MODULES
    for name in module.__all__
    if inspect.isclass(member := getattr(module, name)) or inspect.isfunction(member)
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_has_example(name):
    assert "Examples\n--------\n" in inspect.cleandoc(PUBLIC[name].__doc__ or "")


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_function_docstring_lists_parameters_and_result(name):
    docstring = inspect.getdoc(PUBLIC[name])
    documented = {
        parameter.lstrip("*")
        for line in docstring.splitlines()
        if not line.startswith(" ")
        for parameter in line.partition(" : ")[0].split(", ")
    }
    assert set(inspect.signature(PUBLIC[name]).parameters) <= documented
    assert "Returns\n-------\n" in docstring


@pytest.mark.parametrize("name", PUBLIC)
def test_signature_resolves_annotations(name):
    """A name imported under TYPE_CHECKING raises NameError, which breaks help in editors."""
    member = PUBLIC[name]
    methods = inspect.getmembers_static(member) if inspect.isclass(member) else [(name, member)]
    for _, method in methods:
        if inspect.isfunction(function := getattr(method, "__func__", method)):
            inspect.signature(function)
