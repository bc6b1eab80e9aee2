"""Writes C for a weak, loudly failing stub of each function that a preprocessed header declares.

Usage: cpp HEADER | stubs.py PREFIX STATUS
"""

import re
import sys

prefix, status = sys.argv[1:]
print("void softgpu_unimplemented(const char *);")
for name in sorted(set(re.findall(rf"\b({prefix}[A-Z]\w*)\s*\((?!\s*\*)", sys.stdin.read()))):
    body = f'softgpu_unimplemented("{name}"); return {status};'
    print(f"__attribute__((weak)) int {name}(void) {{ {body} }}")
