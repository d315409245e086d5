// Lays an adapter out for one rank's device, as runtime/adapter_layout.h describes.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/ranks/device.h"

namespace trtstack {

struct MatrixShape {
  int outputs = 0;
  int inputs = 0;
  DataType element = DataType::kFloat32;
};

// Those that AdaptedMatrix::matrix counts. Most operations have none.
std::vector<MatrixShape> adaptable_matrices(const Operation& operation);

// Takes the matrices that are this plan's. Throws std::invalid_argument for one that does not fit.
std::vector<std::byte> pack_adapter(const Adapter& adapter, const Plan& plan,
                                    const AdapterFormat& format);

}  // namespace trtstack
