"""The CUDA C++ of one variant: the shared templates, the variant's constants, and one walk."""

from importlib.resources import files

from geru.layout import Element, Variant

OPTIONS = ("--std=c++17",)

_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


def _operand(element: Element | None) -> str:
    if element is None:
        return "Number"
    return f"Array<{_TYPES[element.dtype]}, {str(element.conj).lower()}, {str(element.neg).lower()}>"


def _constants(variant: Variant) -> str:
    real = _TYPES[variant.real]
    names = ("A", "X", "Y", "Alpha", "Beta", "Out")
    sizes = ("rank", "vector", "y_alignment", "across", "down", "unroll")
    lines = [
        "// The variant: all that is known at compile time.",
        f"using Value = {f'Complex<{real}>' if variant.a.is_complex else real};",
        *(f"using {name} = {_operand(e)};" for name, e in zip(names, variant.elements, strict=True)),
        *(f"constexpr int {size.upper()} = {getattr(variant, size)};" for size in sizes),
        f"constexpr bool RAGGED = {str(variant.ragged).lower()};",
    ]
    return "\n".join(lines) + "\n"


def source(variant: Variant) -> str:
    def read(name: str) -> str:
        return files("geru_cupy").joinpath(f"{name}.cu").read_text(encoding="utf-8")

    return "\n".join([read("numbers"), read("memory"), _constants(variant), read("indexing"), read(variant.walk)])
