"""The classes and functions of Python and its libraries that a rented machine's results may name.

Whatever is here may end up in any attribute of any loaded object, and be called from there. So it
holds or computes data, and does not open, run or import what its arguments name.
"""

from __future__ import annotations

import enum
import re
from typing import Any


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


# A pickle may call these.
_MAKERS = _any_of(
    r"builtins\.(set|frozenset|list|tuple|dict|bytearray|bytes|str|int|float|bool|complex|range|slice)",
    r"builtins\.(id|object|\w+Error|Exception)",
    r"collections\.(OrderedDict|defaultdict|deque|Counter)",
    r"(datetime\.(datetime|date|time|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction)",
    r"(pathlib(\._local)?\.(Pure)?PosixPath|types\.SimpleNamespace|functools\.partial|random\.Random)",
    r"(array\.(array|_array_reconstructor)|re\._compile|weakref\.Weak(Key|Value)Dictionary)",
    r"numpy\.(dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))",
    r"numpy\.(ma\.core\._mareconstruct|random\.(_pickle\.__\w+_ctor|bit_generator\.__pyx_\w+))",
    r"pandas\.(core\.indexes\.\w+\._new_\w+|_libs\.[\w.]+\.(_unpickle_\w+|__pyx_unpickle_\w+))",
    r"pandas\.(_libs\.tslibs\.\w+\.\w*_unpickle|core\.internals\.managers\.\w*BlockManager)",
    r"pandas\.(\w+Dtype|core\.arrays\.string_\.StringDtype|_libs\.tslibs\.offsets\.[A-Z]\w+)",
    r"pyarrow\.lib\.(_restore_array|type_for_alias|py_buffer|chunked_array)",
    r"sklearn\.[\w.]+\.(newObj|__pyx_unpickle_\w+)",
    r"sklearn\.(tree\._tree\.Tree|_loss\._loss\.Cy\w+|linear_model\._sgd_fast\.[A-Z]\w+)",
    r"torch\.(Size|device|_utils\._rebuild_sparse_tensor|serialization\._get_layout)",
    r"inspect\.(Signature|Parameter)|builtins\.property",
    r"tokenizers\.(Tokenizer|AddedToken|models\.BPE)",
)
# Objects of these are made without their constructor, and are given their state.
_CLASSES = _any_of(
    r"builtins\.type|abc\.(ABC|ABCMeta)|enum\.(Int|Str)?(Enum|Flag)|argparse\.Namespace|uuid\.UUID",
    r"numpy\.(ndarray|matrix|bool_?|u?int\d+|float\d+|complex\d+|(random|ma|dtypes)\.[\w.]+)",
    r"pandas\.(\w*(DataFrame|Series|Index|Categorical|Dtype)|arrays\.\w+|_libs\.[\w.]+)",
    r"pandas\.core\.(frame|series|flags|(indexes|internals|arrays|dtypes)\.[\w.]+)\.\w+",
    r"scipy\.(sparse\.[\w.]+|optimize\._optimize\.OptimizeResult)|PIL\.Image\.Image",
    # SciPy's distributions stay out, as `adapters.scipy_distributions` explains.
    r"scipy\.interpolate\._interpolate\.interp1d",
    r"sklearn\.(?!externals|datasets|utils\.(?!_bunch))[\w.]+",
    r"(xgboost\.(core|sklearn)|lightgbm\.(basic|sklearn))\.\w+",
    r"torch\.(Tensor|(nn\.(modules|parameter|utils)|ao\.nn|optim|distributions|amp)\.[\w.]+)",
    r"torch\.(nn\.parallel\.\w+|utils\.(hooks|data\.(dataset|dataloader|sampler|distributed)))\.\w+",
    r"torch\.autograd\.grad_mode\.(no_grad|enable_grad)",
    r"torch\.(cuda\.amp\.grad_scaler\.\w+|_dynamo\.eval_frame\.OptimizedModule)",
    r"(torchvision\.(models|transforms|ops)|timm\.(models|layers)|peft|optax|flax\.(core|linen))\.[\w.]+",
    r"transformers\.(models\.\w+\.(modeling|configuration|tokenization)_\w+|activations)\.\w+",
    r"transformers\.((modeling|tokenization)_\w+|(generation\.)?configuration_utils)\.\w+",
    r"transformers\.(pytorch_utils|cache_utils|trainer_utils|utils\.generic)\.\w+",
    r"(lightning\.pytorch|pytorch_lightning)\.core\.(module|datamodule)\.\w+",
    r"lightning(\.|_)fabric\.utilities\.data\.AttributeDict|torchmetrics\.[\w.]+",
    r"keras\.src\.(models|layers|losses|metrics|optimizers|initializers|regularizers)\.[\w.]+",
    r"keras\.src\.(constraints|dtype_policies|ops|random|trainers\.compile_utils)\.[\w.]+",
    r"keras\.src\.(backend\.([\w.]*Variable|[\w.]+KerasTensor|\w+\.optimizers\.[\w.]+))",
    r"keras\.src\.(utils\.tracking\.\w+|callbacks\.history\.History|[\w.]+\.SerializableDict)",
    r"jax\._src\.(random\.)?prng\.PRNG\w+|inspect\._(ParameterKind|empty)",
)
# These may be named, as an activation is, and are not called.
_FUNCTIONS = _any_of(
    r"(math|_operator)\.(?!attrgetter|methodcaller|call$)[a-z]\w*|builtins\.(abs|len|max|min|sum|round)",
    r"numpy\.(mean|sum|max|min|median|std|var|argmax|argmin)",
    r"scipy\.interpolate\._interpolate\.interp1d\._call_linear(_np)?",
    r"torch\.(nn\.(functional|init)|_C\._nn)\.[a-z]\w*",
    r"torch\.(optim|utils\.data\._utils\.collate|amp\.grad_scaler|nn\.modules\.\w+)\.[\w.]+",
    r"torch\.utils\._contextlib\.[\w.]+",  # A function under `@torch.no_grad()`.
    r"transformers\.(optimization|activations|loss\.\w+|models\.\w+\.modeling_\w+)\.[\w.]+",
    r"(sklearn\.(metrics|feature_selection)|torchmetrics\.utilities\.data|jax\._src\.nn|optax)\.[\w.]+",
    r"(torch\.nn\.utils\.parametriz\w+|jax\._src\.random\.threefry\w+)\.[\w.]+",
    r"transformers\.generation\.utils\.GenerationMixin\.\w*prepare_\w+",
    r"keras\.src\.(activations|losses|metrics|optimizers|trainers\.compile_utils)\.[\w.]+",
    r"keras\.src\.(layers|models)\.[\w.]+\.(build|call|inner)",
)
# A function with such a word in its name is not on the list, wherever it is.
_READS_OR_WRITES = re.compile(r"load|save|from_|serializ|import|push_|\.get$|compile\w*$", re.I)
# Single objects, by their types.
_CONSTANTS = _any_of(
    r"builtins\.(ellipsis|NotImplementedType)|numpy\.ufunc|torch\.(dtype|layout|memory_format|qscheme)",
    r"pandas\.(\w+\.)*NA(T|aT)ype|dataclasses\._\w+|numpy\.random\.mtrand\.RandomState",
)
# Only these modules are imported to look a name up.
_LIBRARIES = _any_of(
    r"builtins|collections|datetime|decimal|fractions|pathlib(\._local)?|types|functools|random|array",
    r"re|weakref|abc|enum|argparse|uuid|math|_operator|dataclasses|torch|numpy|pandas|pyarrow\.lib|inspect",
    r"(numpy\._?core\.(_?multiarray\w*|numeric)|pandas\.(_libs|api\.typing)[\w.]*|tokenizers(\.models)?)",
)
# Their `__del__` frees a handle that their own `__setstate__` has made.
_MAY_FINALISE = ("xgboost.", "lightgbm.")
TORCH_FUNCTIONS = _any_of(r"relu_?|tanh|sigmoid|exp|log|abs|sin|cos|softmax|mean|sum|max|min|cat")


def _name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def may_look_up(module: str, name: str) -> bool:
    """Whether this name is worth importing its module for."""
    if "__main__" in module or ".tests" in module:
        return False
    lists = (_MAKERS, _CLASSES, _FUNCTIONS)
    return bool(_LIBRARIES.fullmatch(module) or any(p.fullmatch(f"{module}.{name}") for p in lists))


def may_name(value: Any) -> bool:
    """Whether results may refer to this. It is judged by what it is, not by where it was found."""
    name = _name_of(value)
    if _MAKERS.fullmatch(name):
        return True
    if isinstance(value, type):
        finalises = hasattr(value, "__del__") and not name.startswith(_MAY_FINALISE)
        return bool(_CLASSES.fullmatch(name)) and not finalises
    is_listed = _FUNCTIONS.fullmatch(name) and not _READS_OR_WRITES.search(name)
    return bool(is_listed or _CONSTANTS.fullmatch(_name_of(type(value))))


def may_call(value: Any) -> bool:
    """Whether results may call something that they may name."""
    return isinstance(value, enum.EnumMeta) or bool(_MAKERS.fullmatch(_name_of(value)))


def may_have_closures(module: str) -> bool:
    """Whether results may hold the functions that this module's functions make."""
    return may_look_up(module, "inner") and bool(_FUNCTIONS.fullmatch(f"{module}.inner"))
