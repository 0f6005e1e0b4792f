import re
import tomllib
from importlib.metadata import packages_distributions
from sys import stdlib_module_names

from support import ROOT, imports


def test_the_declared_dependencies_are_those_imported():
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    used = {module for _, (module, *_) in imports()} - {*stdlib_module_names, "fire_train"}
    used.remove("triton")  # part of torch's CUDA builds, which pin its version; without it the plain operations run
    declared = set(map(plain, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    installed = packages_distributions()
    providers = [set(map(plain, installed[module])) for module in used]
    assert all(each & declared for each in providers)
    assert declared - {"onnx", "onnxscript"} <= set().union(*providers)  # torch's exporter imports these
