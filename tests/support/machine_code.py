"""Looks in a compiled kernel's machine code for faults that only a GPU would show."""

import re
import subprocess

import triton

_LINE = re.compile(r"^(?:(\S+):|\s*/\*\w+\*/\s+(@\S+ )?(.*?) ?;)", re.MULTILINE)  # a label, or an instruction
_WGMMA_FROM_REGISTERS = re.compile(r"\wGMMA\S* R\d+, R(\d+),")
_OPERAND_REGISTERS = 4
_WAIT_FOR_ALL = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
_WRITE = re.compile(r"(\S+) (?:P\w, )?R(\d+)")  # an operation, and the first register of its result


def disassemble(cubin):
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spills_in_main_loop(listing):
    """Whether an innermost loop with tensor core instructions also touches local memory."""
    loops = []
    for branch in re.finditer(r"BRA.*`\((\S+)\)", listing):
        start = listing.find(f"{branch[1]}:", 0, branch.start())
        if start >= 0 and "MMA" in listing[start : branch.start()]:
            loops.append(listing[start : branch.start()])
    assert loops, "a kernel with no such loop should not spill at all"
    innermost = [loop for loop in loops if not any(other in loop and other != loop for other in loops)]
    return any(re.search(r"\b(LDL|STL)\b", loop) for loop in innermost)


def overwrites_of_wgmma_operands(listing):
    """The instructions that write a register which a wgmma reads, before the next wait for every wgmma.

    Hopper does not hold such a write back: github.com/triton-lang/triton/issues/9433
    """
    lines = _LINE.findall(listing)
    overwrites = []
    for index, (_, _, instruction) in enumerate(lines):
        if wgmma := _WGMMA_FROM_REGISTERS.match(instruction):
            operand = set(range(int(wgmma[1]), int(wgmma[1]) + _OPERAND_REGISTERS))
            overwrites += [later for later in _until_wait(lines, index + 1) if operand & _written_by(later)]
    return overwrites


def _until_wait(lines, first):
    """The instructions on every path from this line to a wait."""
    labels = {label: index for index, (label, _, _) in enumerate(lines) if label}
    seen = set()
    pending = [first]
    while pending:
        index = pending.pop()
        _, predicate, instruction = lines[index]
        if index in seen or instruction == _WAIT_FOR_ALL:
            continue
        seen.add(index)
        yield instruction
        if branch := re.match(r"BRA.*`\((\S+)\)", instruction):
            pending.append(labels[branch[1]])
        if predicate or not instruction.startswith(("BRA `", "EXIT")):
            pending.append(index + 1)


def _written_by(instruction):
    write = _WRITE.match(instruction)
    if not write:
        return set()
    operation, first = write[1], int(write[2])
    count = 1
    if shape := re.match(r"\wGMMA\.64x(\d+)", operation):
        count = int(shape[1]) // 2
    elif re.search(r"\.128|^LDSM.*\.4$", operation):
        count = 4
    elif re.search(r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", operation):
        count = 2
    return set(range(first, first + count))
