"""write_unimplemented.py HEADERS OUTPUT: implements TensorRT's interfaces by aborting.

The stand-in overrides only those whose contract it enforces, so the runner can call no other.
"""

import re
import sys
from pathlib import Path

INTERFACES = {
    "apiv::VRuntime": "NvInferImpl.h",
    "apiv::VCudaEngine": "NvInferImpl.h",
    "apiv::VExecutionContext": "NvInferImpl.h",
    "apiv::VRuntimeConfig": "NvInferImpl.h",
    "apiv::VRuntimeCache": "NvInferImpl.h",
    "apiv::VHostMemory": "NvInferImpl.h",
    "IPluginRegistry": "NvInferRuntimeCommon.h",
}


def derived_class(interface, header):
    name = interface.rpartition(":")[2]
    code = re.sub(r"//.*", "", header.read_text())
    found = re.search(rf"^class {name}\b[^;]*?^{{(.*?)^}};", code, re.DOTALL | re.MULTILINE)
    if found is None:  # only TensorRT-RTX has a runtime cache
        return ""
    body = found[1]
    declarations = re.findall(r"virtual ([^;{}~]+?)\s*=\s*0;", body)
    methods = [f"  {method} override {{ unimplemented(__func__); }}\n" for method in declarations]
    return f"struct Unimplemented{name} : {interface} {{\n{''.join(methods)}}};\n"


headers, output = map(Path, sys.argv[1:])
classes = "".join(derived_class(name, headers / file) for name, file in INTERFACES.items())
output.write_text(
    "#pragma once\n#include <NvInferRuntime.h>\nnamespace nvinfer1 {\n"
    f"[[noreturn]] void unimplemented(const char* method);\n{classes}}}\n"
)
