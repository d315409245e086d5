// Turns code addresses into words for a fault's message, with addr2line where it is installed.
#pragma once

#include <string>
#include <vector>

namespace trtstack::emulator {

std::string function_name(const void* function);

// One line of text for each place in a .cu or .cuh file that these return addresses stand for.
std::string kernel_source_lines(const std::vector<void*>& frames);

}  // namespace trtstack::emulator
