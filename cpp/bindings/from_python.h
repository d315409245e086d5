// Requests and configs arrive as dicts keyed by the C++ field names. A key that nothing reads is
// refused.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <chrono>
#include <concepts>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "bindings/python_adapters.h"
#include "bindings/python_processor.h"
#include "trtstack/config.h"
#include "trtstack/profiler.h"
#include "trtstack/request.h"

namespace trtstack::bindings {

namespace py = pybind11;

// Whether T is an integer, or holds only integers.
template <typename T>
constexpr bool holds_integers() {
  if constexpr (requires { typename T::value_type; }) {
    return holds_integers<typename T::value_type>();
  } else {
    return std::integral<T> && !std::same_as<T, bool>;
  }
}

// Runs `convert` on a copy of `given`, from which each read() takes its entry.
template <typename T>
T strictly(T (*convert)(const py::dict&), const py::dict& given) {
  const py::dict unread = given.attr("copy")();
  T converted = convert(unread);
  if (unread.empty()) return converted;
  throw std::invalid_argument(py::repr(unread.begin()->first).cast<std::string>() +
                              " is not a field that the executor knows");
}

// Leaves `field` at its default when the entry is missing or None.
template <typename T>
void read(const py::dict& fields, const char* name, T& field) {
  const py::object value = fields.attr("pop")(name, py::none());
  if (value.is_none()) return;
  py::detail::make_caster<T> caster;
  // Converting would truncate a NumPy float to an integer.
  if (!caster.load(value, /*convert=*/!holds_integers<T>())) {
    const py::object shown = py::module_::import("reprlib").attr("repr")(value);
    throw std::invalid_argument(
        std::string(name) + " has the wrong type or is out of range: " + shown.cast<std::string>());
  }
  field = py::detail::cast_op<T>(std::move(caster));
}

// For a field that is a struct of its own.
template <typename Field, typename T>
void read(const py::dict& fields, const char* name, Field& field, T (*convert)(const py::dict&)) {
  const py::object value = fields.attr("pop")(name, py::none());
  if (!value.is_none()) field = strictly(convert, value.cast<py::dict>());
}

inline SamplingConfig to_sampling_config(const py::dict& fields) {
  SamplingConfig config;
  read(fields, "top_k", config.top_k);
  read(fields, "top_p", config.top_p);
  read(fields, "min_p", config.min_p);
  read(fields, "temperature", config.temperature);
  read(fields, "seed", config.seed);
  read(fields, "min_tokens", config.min_tokens);
  read(fields, "repetition_penalty", config.repetition_penalty);
  read(fields, "presence_penalty", config.presence_penalty);
  read(fields, "frequency_penalty", config.frequency_penalty);
  read(fields, "num_return_sequences", config.num_return_sequences);
  read(fields, "no_repeat_ngram_size", config.no_repeat_ngram_size);
  read(fields, "beam_width", config.beam_width);
  read(fields, "length_penalty", config.length_penalty);
  read(fields, "early_stopping", config.early_stopping);
  return config;
}

inline OutputConfig to_output_config(const py::dict& fields) {
  OutputConfig config;
  read(fields, "exclude_input_from_output", config.exclude_input_from_output);
  read(fields, "return_log_probs", config.return_log_probs);
  read(fields, "return_context_logits", config.return_context_logits);
  read(fields, "return_generation_logits", config.return_generation_logits);
  read(fields, "return_perf_metrics", config.return_perf_metrics);
  read(fields, "top_log_probs", config.top_log_probs);
  read(fields, "prompt_log_probs", config.prompt_log_probs);
  return config;
}

inline GuidedDecodingParams to_guided_decoding_params(const py::dict& fields) {
  GuidedDecodingParams params;
  read(fields, "guide_type", params.guide_type);
  read(fields, "guide", params.guide);
  return params;
}

inline std::optional<PythonProcessor> take_processor(const py::dict& fields, const char* name) {
  py::object call = fields.attr("pop")(name, py::none());
  if (call.is_none()) return {};
  return PythonProcessor(std::move(call));
}

inline LogitsPostProcessorConfig to_processor_config(const py::dict& fields) {
  LogitsPostProcessorConfig config;
  for (const auto& [name, call] : py::dict(fields.attr("pop")("processor_map"))) {
    config.processor_map[name.cast<std::string>()] = PythonProcessor(call.cast<py::object>());
  }
  if (const auto batched = take_processor(fields, "processor_batched")) {
    config.processor_batched = *batched;
  }
  return config;
}

inline LoraConfig to_lora_config(const py::dict& fields) {
  LoraConfig config;
  SharedAdapter adapter;
  read(fields, "task", config.task);
  read(fields, "weights", adapter);
  config.weights = adapter.weights;
  return config;
}

inline Image to_image(const py::dict& fields) {
  Image image;
  read(fields, "first_token", image.first_token);
  read(fields, "width", image.width);
  read(fields, "height", image.height);
  const py::object pixels = fields.attr("pop")("pixels", py::none());
  if (!py::isinstance<py::bytes>(pixels)) throw std::invalid_argument("pixels must be bytes");
  const auto bytes = pixels.cast<std::string_view>();
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
  image.pixels.assign(first, first + bytes.size());
  return image;
}

inline Request to_request(const py::dict& fields) {
  Request request;
  read(fields, "sampling_config", request.sampling_config, to_sampling_config);
  read(fields, "output_config", request.output_config, to_output_config);
  read(fields, "input_token_ids", request.input_token_ids);
  read(fields, "max_tokens", request.max_tokens);
  read(fields, "streaming", request.streaming);
  read(fields, "end_ids", request.end_ids);
  read(fields, "stop_words", request.stop_words);
  read(fields, "bad_words", request.bad_words);
  read(fields, "logit_bias", request.logit_bias);
  read(fields, "client_id", request.client_id);
  read(fields, "priority", request.priority);
  read(fields, "return_all_generated_tokens", request.return_all_generated_tokens);
  read(fields, "cache_salt", request.cache_salt);
  read(fields, "guided_decoding_params", request.guided_decoding_params, to_guided_decoding_params);
  read(fields, "logits_post_processor_name", request.logits_post_processor_name);
  if (const auto processor = take_processor(fields, "logits_post_processor")) {
    request.logits_post_processor = *processor;
  }
  read(fields, "kv_transfer", request.kv_transfer);
  read(fields, "lora_config", request.lora_config, to_lora_config);
  for (const py::handle image : fields.attr("pop")("images", py::tuple())) {
    request.images.push_back(strictly(to_image, image.cast<py::dict>()));
  }
  std::optional<std::int32_t> allotted_time_ms;
  read(fields, "allotted_time_ms", allotted_time_ms);
  if (allotted_time_ms) request.allotted_time = std::chrono::milliseconds(*allotted_time_ms);
  return request;
}

inline SchedulerConfig to_scheduler_config(const py::dict& fields) {
  SchedulerConfig config;
  read(fields, "capacity_scheduler_policy", config.capacity_scheduler_policy);
  read(fields, "context_chunking_policy", config.context_chunking_policy);
  return config;
}

inline KvCacheConfig to_kv_cache_config(const py::dict& fields) {
  KvCacheConfig config;
  read(fields, "enable_block_reuse", config.enable_block_reuse);
  read(fields, "enable_partial_reuse", config.enable_partial_reuse);
  read(fields, "max_tokens", config.max_tokens);
  read(fields, "free_gpu_memory_fraction", config.free_gpu_memory_fraction);
  read(fields, "state_cache_size", config.state_cache_size);
  read(fields, "event_buffer_max_size", config.event_buffer_max_size);
  read(fields, "host_cache_size", config.host_cache_size);
  read(fields, "disk_cache_path", config.disk_cache_path);
  read(fields, "disk_cache_size", config.disk_cache_size);
  read(fields, "shrink_disk_cache", config.shrink_disk_cache);
  read(fields, "store_url", config.store_url);
  std::optional<std::int32_t> store_ttl_s;
  read(fields, "store_ttl_s", store_ttl_s);
  if (store_ttl_s) config.store_ttl = std::chrono::seconds(*store_ttl_s);
  return config;
}

inline GuidedDecodingConfig to_guided_decoding_config(const py::dict& fields) {
  GuidedDecodingConfig config;
  read(fields, "library", config.library);
  read(fields, "tokenizer_file", config.tokenizer_file);
  read(fields, "tokenizer_str", config.tokenizer_str);
  read(fields, "stop_token_ids", config.stop_token_ids);
  return config;
}

inline SpeculativeConfig to_speculative_config(const py::dict& fields) {
  SpeculativeConfig config;
  read(fields, "draft_engine", config.draft_engine);
  read(fields, "use_draft_head", config.use_draft_head);
  read(fields, "max_draft_len", config.max_draft_len);
  read(fields, "adaptive", config.adaptive);
  return config;
}

inline PeftCacheConfig to_peft_cache_config(const py::dict& fields) {
  PeftCacheConfig config;
  read(fields, "host_cache_size", config.host_cache_size);
  read(fields, "device_cache_size", config.device_cache_size);
  read(fields, "device_cache_percent", config.device_cache_percent);
  if (fields.contains("load")) config.load = to_adapter_loader(fields.attr("pop")("load"));
  return config;
}

inline ExecutorConfig to_executor_config(const py::dict& fields) {
  ExecutorConfig config;
  read(fields, "scheduler_config", config.scheduler_config, to_scheduler_config);
  read(fields, "kv_cache_config", config.kv_cache_config, to_kv_cache_config);
  read(fields, "guided_decoding_config", config.guided_decoding_config, to_guided_decoding_config);
  read(fields, "speculative_config", config.speculative_config, to_speculative_config);
  read(fields, "logits_post_processor_config", config.logits_post_processor_config,
       to_processor_config);
  read(fields, "max_beam_width", config.max_beam_width);
  read(fields, "peft_cache_config", config.peft_cache_config, to_peft_cache_config);
  read(fields, "enable_chunked_context", config.enable_chunked_context);
  read(fields, "max_batch_size", config.max_batch_size);
  read(fields, "max_num_tokens", config.max_num_tokens);
  read(fields, "max_seq_len", config.max_seq_len);
  read(fields, "max_queue_size", config.max_queue_size);
  read(fields, "num_threads", config.num_threads);
  read(fields, "iter_stats_max_iterations", config.iter_stats_max_iterations);
  read(fields, "request_stats_max_iterations", config.request_stats_max_iterations);
  read(fields, "profiler", config.profiler);
  return config;
}

}  // namespace trtstack::bindings
