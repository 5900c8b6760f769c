"""The text of C: types, literals, constant tables and blocks, valid as C99 and as C++11."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from polycast.ir.instructions import Instruction, Table

C_TYPES = {"double": "double", "float": "float", "int32": "int32_t"}
# The tables' types that AVR keeps in flash, each with its function in avr/pgmspace.h.
FLASH_READERS = {
    "uint8": "byte", "int8": "byte", "uint16": "word", "int16": "word", "int32": "dword",
    "float32": "float",
}  # fmt: skip
LINE_WIDTH = 100


def format_type(dtype: np.dtype[np.number] | str) -> str:
    name = np.dtype(dtype).name
    return {"float32": "float", "float64": "double"}.get(name, f"{name}_t")


def format_literals(values: Table) -> list[str]:
    """Decimal, since C++11 has no hexadecimal floats, with the digits that identify each number."""
    numbers = values.ravel().tolist()
    if values.dtype == np.float32:
        return [f"{number:.8e}f" for number in numbers]
    if values.dtype.kind == "u":
        return [f"{number}u" for number in numbers]
    return (
        list(map(repr, numbers)) if values.dtype.kind == "f" else list(map(format_integer, numbers))
    )


def format_integer(value: int | np.integer) -> str:
    return "INT32_MIN" if value == -(2**31) else str(value)


def format_index(*parts: str | int) -> str:
    """Return the sum of unsigned expressions and constants, without the zeros."""
    terms = [part if isinstance(part, str) else f"{part}u" for part in parts if part != 0]
    return " + ".join(terms) or "0u"


def format_product(name: str, factor: int) -> str:
    return name if factor == 1 else f"({name} * {factor}u)"


def format_flash_macros(dtypes: set[str]) -> list[str]:
    """Define POLYCAST_FLASH, and READ_<type> for each type of table in `dtypes`."""
    names = sorted(dtypes & FLASH_READERS.keys())
    if not names:
        return []
    return [
        "#if defined(__AVR__) /* keep the tables in flash */",
        "#include <avr/pgmspace.h>",
        "#define POLYCAST_FLASH PROGMEM",
        *(
            f"#define {_name_reader(name)}(entry) "
            f"(({format_type(name)})pgm_read_{FLASH_READERS[name]}(&(entry)))"
            for name in names
        ),
        "#else",
        "#define POLYCAST_FLASH",
        *(f"#define {_name_reader(name)}(entry) (entry)" for name in names),
        "#endif",
    ]


def _name_reader(dtype_name: str) -> str:
    return f"PC_{dtype_name[0].upper()}{np.dtype(dtype_name).itemsize * 8}"


class FunctionWriter:
    """The body of one function. It declares each table that its statements read."""

    def __init__(self) -> None:
        self.tables: dict[str, Table] = {}
        self.used_tables: dict[str, Table] = {}
        self._lines: list[str] = []
        self._depth = 1

    def load_tables(self, instruction: Instruction) -> None:
        self.tables |= instruction.build_tables()

    def read_table(self, name: str, index: str | int, pointer: str | None = None) -> str:
        """Return the expression for an entry of a table, or of a `pointer` into it."""
        table = self.used_tables[name] = self.tables[name]
        entry = f"{pointer or name}[{index}]"
        return (
            f"{_name_reader(table.dtype.name)}({entry})"
            if table.dtype.name in FLASH_READERS
            else entry
        )

    def write_pointer(self, pointer: str, name: str, index: str) -> None:
        dtype = format_type(self.tables[name].dtype)
        self.write(f"const {dtype} *const {pointer} = &{name}[{index}];")

    def write(self, *lines: str) -> None:
        self._lines += ["    " * self._depth * (line[0] != "#") + line for line in lines]

    def open_block(self, head: str) -> None:
        self.write(f"{head} {{".lstrip())
        self._depth += 1

    def close_block(self) -> None:
        self._depth -= 1
        self.write("}")

    def switch_block(self, head: str) -> None:
        """Close a branch of an `if`, and open the next."""
        self._depth -= 1
        self.open_block(f"}} {head}")

    @contextmanager
    def write_block(self, head: str) -> Iterator[None]:
        self.open_block(head)
        yield
        self.close_block()

    def write_loop(self, index: str, count: int | str) -> AbstractContextManager[None]:
        limit = format_index(count)
        return self.write_block(f"for (size_t {index} = 0u; {index} < {limit}; ++{index})")

    def format_function(self, signature: str) -> str:
        tables = [_format_table(name, table) for name, table in self.used_tables.items()]
        return "\n".join([signature, "{", *tables, *self._lines, "}"])


def _format_table(name: str, table: Table) -> str:
    cells = format_literals(table)
    step = (LINE_WIDTH - 8) // (max(map(len, cells)) + 2)
    rows = ",\n        ".join(", ".join(cells[i : i + step]) for i in range(0, len(cells), step))
    storage = " POLYCAST_FLASH" * (table.dtype.name in FLASH_READERS)
    head = f"static const {format_type(table.dtype)} {name}[{len(cells)}]{storage}"
    return f"    {head} = {{\n        {rows}\n    }};"
