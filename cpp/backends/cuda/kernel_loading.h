// CUDA loads a kernel at its first use, and may wait for the card to be idle in order to do so. A
// card that is in a collective is not idle until every rank has come, and the loading thread holds
// locks that the other ranks need to come. So ranks load their kernels beforehand.
#pragma once

#include <span>

namespace trtstack::cuda {

// Loads every kernel of this library or program that the current card has code for.
void load_kernels();

// Their handles, for any card. The emulator has no such list.
std::span<const void* const> linked_kernels();

}  // namespace trtstack::cuda
