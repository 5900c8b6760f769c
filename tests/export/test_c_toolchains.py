"""The exported files as a firmware project uses them."""

import re
import subprocess

import numpy as np
import pytest
from command import run_command
from compiled_c import (
    STAGES,
    WARNINGS,
    build_staged_result,
    require_tool,
    with_fixed_point,
)
from results import ODD_NAMES, make_random_piecewise

import polycast as pc
from polycast.ir.lowering import lower_representation
from polycast.ir.thumb_cost import estimate_thumb_cost

MISRA_DEVIATIONS = {"2.3", "10.1"}  # as docs/guides/firmware.md lists them


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a.c to e.c and their headers, which together use every instruction."""
    path = tmp_path_factory.mktemp("exports")
    named = make_random_piecewise(input_names=ODD_NAMES[1:], outputs=3)
    table = pc.approximate(
        lambda x: x[0] * x[1] ** 2, pc.Box([0, 0], 1), tol=0.01, precision="int32", blend=True
    )
    exports = {
        "a": (build_staged_result(*STAGES), {"precision": "float"}),
        "b": (with_fixed_point(build_staged_result("union", "clip"), 2**-20, 2**-14, 32, 16), {}),
        "c": (named, {"precision": "float", "jacobian": True, "clamp": True}),
        "d": (table, {}),
        "e": (with_fixed_point(named, 2**-20, 2**-20, 64), {"clamp": True}),
    }
    for name, (result, options) in exports.items():
        result.export("c", path / f"{name}.c", name=name, **options)
    return path


NAMES = "abcde"
SOURCES = [f"{name}.c" for name in NAMES]
SELF_TESTS = [f"-D{name.upper()}_SELF_TEST" for name in NAMES]


@require_tool("g++")
@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++11"]], ids=["C", "C++"])
def test_headers_link_a_cpp_program_to_the_sources(directory, compiler):
    subprocess.run([*compiler, *WARNINGS, *SELF_TESTS, "-c", *SOURCES], cwd=directory, check=True)
    includes = "".join(f'#include "{name}.h"\n' for name in NAMES * 2)
    calls = " + ".join(f"{name}_self_test()" for name in NAMES)
    (directory / "main.cpp").write_text(f"{includes}int main() {{ return {calls}; }}\n")
    objects = [f"{name}.o" for name in NAMES]
    subprocess.run(
        ["g++", "-std=c++11", *WARNINGS, "main.cpp", *objects], cwd=directory, check=True
    )
    assert subprocess.run([directory / "a.out"]).returncode == 0


@require_tool("avr-gcc")
def test_avr_build_keeps_every_table_in_flash(directory):
    command = ["avr-gcc", "-mmcu=atmega328p", "-std=c99", "-Os", *WARNINGS, *SELF_TESTS, "-c"]
    subprocess.run([*command, *SOURCES], cwd=directory, check=True)
    for name in NAMES:
        listing = subprocess.check_output(["avr-size", "-A", f"{name}.o"], cwd=directory, text=True)
        sizes = dict(re.findall(r"^(\.\S+) +(\d+)", listing, re.MULTILINE))
        assert int(sizes[".progmem.data"]) > 0 and sizes[".data"] == "0" and ".rodata" not in sizes


@require_tool("cppcheck")
def test_misra_check_finds_only_the_listed_deviations(directory):
    command = ["cppcheck", "-q", "--addon=misra", "--enable=style", "--template={id}"]
    report = subprocess.run([*command, *SOURCES], cwd=directory, capture_output=True, text=True)
    assert set(report.stderr.split()) == {f"misra-c2012-{rule}" for rule in MISRA_DEVIATIONS}


def test_export_replaces_only_its_own_header(tmp_path):
    q = make_random_piecewise()
    q.export("c", tmp_path / "law.c", name="first")
    q.export("c", tmp_path / "law.c", name="second")
    assert "second_eval" in (tmp_path / "law.h").read_text()
    (tmp_path / "law.h").write_text("/* written by hand */")
    with pytest.warns(UserWarning, match="left as it is"):
        q.export("c", tmp_path / "law.c")
    assert (tmp_path / "law.h").read_text() == "/* written by hand */"


def test_export_command_passes_the_integer_options(tmp_path):
    (q := make_random_piecewise()).save(saved := tmp_path / "q.npz")
    scales = {"input_scale": 2**-10, "output_scale": [0.001, 0.002]}
    options = "--precision", "int32", "--input-scale", 2**-10, "--output-scale", "0.001,0.002"
    summary = run_command(
        "export", saved, *options, "--clamp", "-o", tmp_path / "q.c", "--json"
    ).json
    assert (tmp_path / "q.c").read_text() == q.export("c", precision="int32", clamp=True, **scales)
    assert summary["error_bound"] == pc.export.c_error_bound(q, "int32", **scales).tolist()
    assert summary["header"] == str(tmp_path / "q.h")


AVR_MAIN = """
#include <avr/interrupt.h>
#include <avr/sleep.h>
int %s_self_test(void);
int main(void)
{
    UCSR0B = 1 << TXEN0;
    for (const char *text = %s_self_test() ? "failed\\n" : "passed\\n"; *text; ++text) {
        loop_until_bit_is_set(UCSR0A, UDRE0);
        UDR0 = *text;
    }
    cli();
    sleep_cpu();
}
"""


@require_tool("avr-gcc")
@require_tool("simavr")
@pytest.mark.parametrize("name", NAMES)
def test_self_test_passes_where_int_has_16_bits(directory, name):
    (directory / "avr.c").write_text(AVR_MAIN % (name, name))
    command = [
        "avr-gcc",
        "-mmcu=atmega328p",
        "-Os",
        *SELF_TESTS,
        "avr.c",
        f"{name}.c",
        "-o",
        "avr.elf",
    ]
    subprocess.run(command, cwd=directory, check=True)
    command = ["simavr", "-m", "atmega328p", "-f", "16000000", "avr.elf"]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)
    assert "passed" in output.stdout + output.stderr


@require_tool("arm-none-eabi-gcc")
@pytest.mark.parametrize(
    "options", [{"max_bytes": 300}, {"max_bytes": 2048}, {"order": 4}], ids=str
)
def test_estimate_thumb_cost_covers_the_compiled_size(tmp_path, options):
    box = pc.Box([0, 0], 1)
    q = pc.approximate(lambda x: np.sin(x[0] * x[1]), box, tol=3e-3, precision="int32", **options)
    q.export("c", tmp_path / "p.c")
    command = ["arm-none-eabi-gcc", "-mcpu=cortex-m0", "-mthumb", "-O2", "-c", "p.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
    size = int(subprocess.check_output(["arm-none-eabi-size", "p.o"], cwd=tmp_path).split()[-3])
    estimate = estimate_thumb_cost(lower_representation(q.representation, "int32")).flash_bytes
    assert size <= estimate <= min(size + 150, options.get("max_bytes", np.inf))
