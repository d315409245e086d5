// All that a TensorRT plugin must know but how to launch: its fields, types, shapes and workspace.
// It needs neither TensorRT nor CUDA, and both the C++ shells and the Python ones call it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TRTSTACK_API __attribute__((visibility("default")))
#define TRTSTACK_PLUGIN_NAMESPACE "trtstack"
// Changes when a plugin can no longer serve an older engine, so that such an engine is refused.
#define TRTSTACK_PLUGIN_VERSION "1"

#ifdef __cplusplus
extern "C" {
#endif

// The numbers are those of nvinfer1::PluginFieldType and nvinfer1::DataType.
enum { TRTSTACK_FIELD_FLOAT32 = 1, TRTSTACK_FIELD_INT32 = 5, TRTSTACK_FIELD_INT64 = 10 };
enum { TRTSTACK_FLOAT32 = 0, TRTSTACK_FLOAT16 = 1, TRTSTACK_INT32 = 3, TRTSTACK_BFLOAT16 = 7 };

typedef struct TrtstackField {
  const char* name;
  const void* data;  // null in a declaration
  int32_t type;
  int32_t length;  // every field is one number
} TrtstackField;

// Dense, and [rows] or [rows, width].
typedef struct TrtstackShape {
  int32_t rank;
  int64_t rows;  // -1 until it is known
  int64_t width;
} TrtstackShape;

typedef struct TrtstackTensor {
  const char* name;
  int32_t type;
  TrtstackShape shape;
  int32_t rows_of;  // the input that has as many rows, or -1; every output has one
} TrtstackTensor;

typedef struct TrtstackPlugin TrtstackPlugin;

// The arrays live as long as their plugin.
typedef struct TrtstackSignature {
  const TrtstackField* fields;  // to serialize: they create an equal plugin
  int32_t num_fields;
  const TrtstackTensor* inputs;
  int32_t num_inputs;
  const TrtstackTensor* outputs;
  int32_t num_outputs;
  size_t workspace_bytes;
} TrtstackSignature;

TRTSTACK_API const char* trtstack_plugin_version(void);
// Null past the last operation.
TRTSTACK_API const char* trtstack_plugin_operation(int32_t index);
// Null past the operation's last field.
TRTSTACK_API const TrtstackField* trtstack_plugin_declared_field(const char* operation,
                                                                 int32_t index);

// Null for a missing, unknown or unsuitable field.
TRTSTACK_API TrtstackPlugin* trtstack_plugin_create(const char* operation,
                                                    const TrtstackField* fields, int32_t count);
TRTSTACK_API void trtstack_plugin_destroy(TrtstackPlugin* plugin);
TRTSTACK_API const TrtstackSignature* trtstack_plugin_signature(const TrtstackPlugin* plugin);

// Each returns 0 if these are fit to be the plugin's inputs.
TRTSTACK_API int32_t trtstack_plugin_check_types(const TrtstackPlugin* plugin, const int32_t* types,
                                                 int32_t count);
TRTSTACK_API int32_t trtstack_plugin_check_shapes(const TrtstackPlugin* plugin,
                                                  const TrtstackShape* shapes, int32_t count);

// Why this thread's latest call failed.
TRTSTACK_API const char* trtstack_plugin_error(void);

#ifdef __cplusplus
}
#endif
