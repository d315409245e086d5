#include "cuda/emulator/source_lines.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace trtstack::emulator {
namespace {

// The lines that addr2line prints for addresses in the module that holds the emulator.
std::vector<std::string> addr2line(const char* options, const std::vector<const void*>& addresses) {
  Dl_info info{};
  link_map* module = nullptr;
  dladdr1(reinterpret_cast<void*>(&function_name), &info, reinterpret_cast<void**>(&module),
          RTLD_DL_LINKMAP);
  const std::string program = "/proc/" + std::to_string(getpid()) + "/exe";
  // Through the environment, so that the shell never parses a path.
  setenv("TRTSTACK_EMULATOR_MODULE", *module->l_name != 0 ? module->l_name : program.c_str(), 1);
  std::ostringstream command;
  command << "addr2line 2>/dev/null -e \"$TRTSTACK_EMULATOR_MODULE\" " << options << std::hex;
  for (const void* address : addresses) {
    command << ' ' << reinterpret_cast<std::uintptr_t>(address) - module->l_addr;
  }

  std::vector<std::string> lines;
  FILE* output = popen(command.str().c_str(), "r");
  if (output == nullptr) return lines;
  std::array<char, 4096> line{};
  while (std::fgets(line.data(), line.size(), output) != nullptr) {
    lines.emplace_back(line.data()).pop_back();
  }
  pclose(output);
  return lines;
}

}  // namespace

std::string function_name(const void* function) {
  const std::vector<std::string> lines = addr2line("--functions --demangle --inlines", {function});
  // Pairs of a name and a place, the outermost last.
  return lines.size() < 2 ? "a kernel" : lines[lines.size() - 2];
}

std::string kernel_source_lines(const std::vector<void*>& frames) {
  if (frames.empty()) return "";
  std::vector<const void*> calls;
  for (const void* frame : frames) calls.push_back(static_cast<const char*>(frame) - 1);
  std::string text;
  for (const std::string& line : addr2line("--inlines", calls)) {
    if (line.find(".cu:") != std::string::npos || line.find(".cuh:") != std::string::npos) {
      text += "\n  at " + line;
    }
  }
  return text;
}

}  // namespace trtstack::emulator
