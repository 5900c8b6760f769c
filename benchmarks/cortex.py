"""Cross-compile C for a Cortex-M, and count its instructions in the Unicorn emulator."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import unicorn
from unicorn import arm_const

CPU_FLAGS = {
    "M0": ["-mcpu=cortex-m0"],
    "M4F": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
}
FLASH, RAM, RETURN_ADDRESS = 0x8000, 0x2000_0000, 0x4000
FLASH_SIZE, RAM_SIZE = 2**22, 2**18


class CortexProgram:
    """`int f_eval(x, y)` at -O2, with all that it needs from libgcc and libm."""

    def __init__(self, source, cpu="M0"):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "f.c").write_text(source)

            def run_tool(tool, *arguments):
                command = [f"arm-none-eabi-{tool}", *arguments]
                return subprocess.check_output(command, cwd=directory, text=True)

            Path(directory, "f.ld").write_text(
                f"SECTIONS {{ . = {FLASH}; .text : {{ *(.text* .rodata* .data* .bss*) }} }}"
            )
            link = [
                "-nostartfiles",
                "-T",
                "f.ld",
                "-Wl,-e,f_eval,--gc-sections,--no-warn-rwx-segments",
            ]
            run_tool("gcc", "-O2", "-mthumb", *CPU_FLAGS[cpu], "f.c", *link, "-lm", "-o", "f.elf")
            run_tool("objcopy", "-O", "binary", "-j", ".text", "f.elf", "f.bin")
            self.image = Path(directory, "f.bin").read_bytes()
            symbols = (line.split() for line in run_tool("nm", "f.elf").splitlines())
            self.entry = next(int(fields[0], 16) for fields in symbols if fields[-1] == "f_eval")
        self.flash_bytes, self._instruction_count = len(self.image), 0
        self._emulator = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        self._emulator.reg_write(arm_const.UC_ARM_REG_C1_C0_2, 0xF << 20)  # enable the FPU
        self._emulator.reg_write(arm_const.UC_ARM_REG_FPEXC, 1 << 30)
        self._emulator.mem_map(0, FLASH_SIZE)
        self._emulator.mem_map(RAM, RAM_SIZE)
        self._emulator.mem_write(FLASH, self.image)

        @cache
        def count_block(address, size):
            count, offset = 0, address - FLASH
            while offset < address - FLASH + size:  # a 32-bit encoding starts with 0b11101 or more
                count, offset = count + 1, offset + (4 if self.image[offset + 1] >= 0xE8 else 2)
            return count

        def add_block(_emulator, address, size, _data):
            self._instruction_count += count_block(address, size)

        self._emulator.hook_add(unicorn.UC_HOOK_BLOCK, add_block, begin=FLASH, end=FLASH_SIZE)

    def run(self, points, output_count):
        """Return y and the number of instructions, for each row of int32 or float32 `points`."""
        emulator, results, counts = self._emulator, [], []
        for point in points:
            emulator.mem_write(RAM, point.tobytes())
            emulator.reg_write(arm_const.UC_ARM_REG_R0, RAM)
            emulator.reg_write(arm_const.UC_ARM_REG_R1, RAM + 4096)
            emulator.reg_write(arm_const.UC_ARM_REG_SP, RAM + RAM_SIZE)
            emulator.reg_write(arm_const.UC_ARM_REG_LR, RETURN_ADDRESS | 1)
            self._instruction_count = 0
            emulator.emu_start(self.entry | 1, RETURN_ADDRESS)
            assert emulator.reg_read(arm_const.UC_ARM_REG_R0) == 0, "the status is not 0"
            results.append(
                np.frombuffer(emulator.mem_read(RAM + 4096, 4 * output_count), point.dtype)
            )
            counts.append(self._instruction_count)
        return np.array(results), np.array(counts)
