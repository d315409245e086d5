// The KV cache's events leave as tuples, which trtstack.executor.kv_cache puts in classes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <variant>
#include <vector>

#include "trtstack/kv_events.h"

namespace trtstack::bindings {

namespace py = pybind11;

inline py::tuple to_python(const KvCacheCreatedData& data) {
  return py::make_tuple("created", data.num_blocks);
}

inline py::tuple to_python(const KvCacheStoredData& data) {
  py::list blocks;
  for (const KvCacheStoredBlock& block : data.blocks) {
    blocks.append(py::make_tuple(block.block_hash, block.tokens));
  }
  return py::make_tuple("stored", data.parent_hash, blocks, data.owner.lora_id,
                        py::bytes(data.owner.cache_salt));
}

inline py::tuple to_python(const KvCacheRemovedData& data) {
  return py::make_tuple("removed", data.block_hashes);
}

inline py::list to_python(const std::vector<KvCacheEvent>& events) {
  py::list list;
  for (const KvCacheEvent& event : events) {
    const py::tuple data = std::visit([](const auto& each) { return to_python(each); }, event.data);
    list.append(py::make_tuple(event.event_id, event.window_size, data));
  }
  return list;
}

}  // namespace trtstack::bindings
