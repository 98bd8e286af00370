"""The ABI only grows: whatever abi.txt records of functions, struct layouts and constants must still be so.

abi.py [--record] INCLUDE-FOLDER LIBRARY-FOLDER
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

RECORD = Path(__file__).with_name("abi.txt")
INCLUDE = "#include <gpuarena/gpuarena.h>\n"


def output(*command, text=None):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def plain(declaration):
    """One line, without the names of parameters, which are no part of the ABI."""
    text = re.sub(r"\b(struct|extern) ", "", " ".join(declaration.split()))
    return re.sub(r"(?<=[\w*]) ?(?<![\w])\w+(?=,|\)(?!\())", "", text).replace("( ", "(")


def symbols(*nm_arguments):
    names = [line.split()[-1] for line in output("nm", "--defined-only", *nm_arguments).splitlines() if " " in line]
    return dict(name.partition("@")[::2] for name in names if not name.startswith("GPUARENA_"))


def describe(include, libraries):
    """Every fact of the ABI, by name."""
    source = output("cc", "-E", "-P", "-dD", f"-I{include}", "-", text=INCLUDE)
    constants = re.findall(r"^#define (GPUARENA_(?!VERSION_)\w+) +\S", source, re.M)
    source = re.sub(r"^#.*", "", source, flags=re.M)
    source = re.sub(r"static inline[^{;]*\{(?:[^{}]|\{[^{}]*\})*\}", "", source)

    facts = {}
    exported = symbols("-D", f"{libraries}/libgpuarena.so")
    declared = {m[1]: m[0] for m in re.finditer(r"(?<=[;}])\s*(?!\s|typedef)[\w\s*]+?\b(gpuarena_\w+)\([^;]*", source)}
    for where, names in [("gpuarena.h", declared), ("libgpuarena.a", symbols("-g", f"{libraries}/libgpuarena.a"))]:
        if names.keys() != exported.keys():
            sys.exit(f"libgpuarena.so and {where} differ in {sorted(names.keys() ^ exported.keys())[:20]}")
    for name, version in exported.items():
        facts[f"function {name}"] = f"{version.lstrip('@')} {plain(declared[name])}"
    for match in re.finditer(r"typedef (?!struct)[^;{(]*?(?:\(\*)?\b(gpuarena_\w+)(?:\)[^;]*)?(?=;)", source):
        facts[f"type {match[1]}"] = plain(match[0])

    prints = [f'printf("constant {name} = %lld\\n", (long long)({name}));' for name in constants]
    for struct, body in re.findall(r"struct (gpuarena_\w+) \{([^}]*)\}", source):
        prints.append(f'printf("struct {struct} = %zu\\n", sizeof({struct}));')
        for field in filter(str.strip, body.split(";")):
            name = re.search(r"(\w+)(\)\(.*|\[.*)?$", field.strip(), re.S)[1]
            prints.append(f'printf("field {struct}.{name} = %zu {plain(field)}\\n", offsetof({struct}, {name}));')
    with tempfile.TemporaryDirectory() as folder:
        program = f"{INCLUDE}#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {''.join(prints)} }}"
        output("cc", f"-I{include}", "-x", "c", "-", "-o", f"{folder}/describe", text=program)
        return facts | parse(output(f"{folder}/describe"))


def parse(text):
    return dict(line.split(" = ") for line in text.splitlines())


def breaks(old, new):
    for name, value in old.items():
        grew = name.startswith("struct ") and int(new.get(name, 0)) > int(value)
        if new.get(name) != value and not grew:
            yield f"{name} was {value}, and is now {new.get(name, 'gone')}"
    for name in new.keys() - old.keys():
        struct = "struct " + name.removeprefix("field ").partition(".")[0]
        # An old caller's struct_size covers its padding, which may hold anything.
        if struct in old and int(new[name].split()[0]) < int(old[struct]):
            yield f"{name} lies within the {old[struct]} bytes that the struct already had"


def check_the_check(include, libraries, now):
    """Edits of the header that would break old callers are caught, and one that would not is let through."""
    header = Path(include, "gpuarena/gpuarena.h").read_text()
    for pattern, edit, allowed in [
        (r"\} gpuarena_request;", r"int later; \g<0>", True),
        (r"size_t alignment;", r"size_t early; \g<0>", False),
        (r"(#define GPUARENA_OUT_OF_MEMORY).*", r"\1 99", False),
        (r"size_t keep_bytes", "int keep_bytes", False),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "gpuarena").mkdir()
            Path(folder, "gpuarena/gpuarena.h").write_text(re.sub(pattern, edit, header))
            edited = describe(folder, libraries)
            assert edited != now and any(breaks(now, edited)) != allowed, pattern


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("include")
    parser.add_argument("libraries")
    arguments = parser.parse_args()
    now = describe(arguments.include, arguments.libraries)
    if arguments.record:
        RECORD.write_text("".join(f"{name} = {value}\n" for name, value in now.items()))
        return
    recorded = parse(RECORD.read_text())
    if broken := list(breaks(recorded, now)):
        sys.exit("\n".join(["Programs built against the recorded ABI would break:", *broken]))
    check_the_check(arguments.include, arguments.libraries, now)
    print(f"{len(recorded)} recorded facts hold; `make abi` would record {len(now) - len(recorded)} more")


if __name__ == "__main__":
    main()
