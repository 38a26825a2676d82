"""A kernel's name taken apart: demangled, mangled or cut short."""

import re
from functools import lru_cache

_LONGEST_NAME = 8192
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::|<unnamed>::")
_FUNCTION = re.compile(r"[^<(]*")
_MANGLED = re.compile(r"_ZN?L?(?=\d)")
_LENGTH = re.compile(r"L?(\d{1,4})")

# Launchers that run whatever their template arguments name.
_LAUNCHER = re.compile(r"cutlass::(device_kernel|Kernel\d?)$|kentry$|elementwise_kernel|native::reduce_kernel$")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_WRAPPING = re.compile(
    r"void|at|native|cutlass|gemm|kernel|flash|vllm|c10|std|ck_tile|int|long|unsigned|float|double|bool|const"
    r"|Half|BFloat16|T\d+|binary_internal|templates|cuda|detail|enable_sm\w+|gpu_\w*kernel\w*|func_wrapper_t"
    r"|ReduceOp|[AB]UnaryFunctor|BinaryFunctor"
)
_VARIANT = re.compile(r"GroupProblemShape|GemmType\)[1235]")


def split_name(name: str) -> tuple[str, str]:
    """The function with its namespaces, and the template arguments and parameters that follow it."""
    text = _ANONYMOUS.sub("", name[:_LONGEST_NAME].strip())
    if mangled := _MANGLED.match(text):
        return _split_mangled(text, mangled.end())
    if text.startswith("std::enable_if<") and ">::type " in text:
        text = text.partition(">::type ")[2]
    text = text.removeprefix("void ")
    # CuTe DSL spells the arguments' types into the name itself.
    function = _FUNCTION.findall(text)[0].partition("_object_at_")[0]
    return function.strip(), text[len(function) :]


def is_launcher(function: str) -> bool:
    return bool(_LAUNCHER.search(function))


@lru_cache(maxsize=1 << 14)
def short_name(name: str) -> str:
    """A name for tables. Instances of one template share it, unless the arguments say what the kernel does."""
    function, rest = split_name(name)
    if function.startswith(("Memcpy", "Memset")) or not function:
        return name.strip()
    function = function.removeprefix("at::native::").removeprefix("kernel_cutlass_kernel_")
    cut = "..." if rest.endswith("...") else ""
    if not is_launcher(function):
        return function + ("<grouped>" if _VARIANT.search(rest) else "")
    arguments = _IDENTIFIER.finditer(rest) if rest.startswith("<") else iter(())
    work = next((word for word in arguments if not _WRAPPING.fullmatch(word[0])), None)
    if work is None or (work.start() <= 1 and work.end() < len(rest) - 3 and rest[work.end()] == "*"):
        return function
    label = work[0] + (cut if work.end() >= len(rest) - 3 else "")
    if "::" in function and not function.startswith("at"):
        return label + ("<grouped>" if _VARIANT.search(rest) else "")
    return f"{function}<{label}>"


def _split_mangled(text: str, position: int) -> tuple[str, str]:
    """Only the identifiers are recovered: each is its length and then its letters."""
    function: list[str] = []
    arguments: list[str] = []
    words = function
    while found := _LENGTH.search(text, position):
        if found.start() > position:
            words = arguments
        position = found.end()
        # Digits also stand in literals (Li128E) and back references (S1_).
        is_literal = text[found.start() - 2 : found.start() - 1] == "L" and words is arguments
        if is_literal or text[found.start() - 1] in "ST" and words is arguments or text[position : position + 1] == "":
            continue
        word = text[position : position + int(found[1])]
        position += len(word)
        if not word.startswith("_GLOBAL__N"):
            words.append(word)
    return "::".join(function), f"<{', '.join(arguments)}" if arguments else ""
