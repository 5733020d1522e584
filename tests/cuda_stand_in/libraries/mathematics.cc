// As much of cuBLAS and cuDNN as lets the provider plan its work. Nothing is computed.
#include <cstdlib>

#include "stand_in.h"

namespace {

// Numbers from cudnn_graph.h.
enum Descriptor { execution_plan = 5 };
enum Attribute { heuristic_mode = 200, heuristic_results = 202, knob_choices = 302, knobs = 1302 };
enum Type { boolean = 2, int64 = 3, descriptor = 15, int32 = 23 };

int create(void** handle) {
  *handle = malloc(1);
  return 0;
}

template <class Value>
int zero(Value* place) {
  *place = {};
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) { return create(handle); }
int cublasLtCreate(void** handle) { return create(handle); }
int cublasGetMathMode(void*, int* mode) { return zero(mode); }
int cublasSetMathMode(void*, int mode) {
  stand_in::note("setting", "cublas-math-mode", mode);
  return 0;
}

int cudnnCreate(void** handle) { return create(handle); }
size_t cudnnGetVersion() { return 92000; }
const char* cudnnGetErrorString(int) { return "stand-in"; }
int cudnnGetStream(void*, void** stream) { return zero(stream); }
int cudnnGetReductionIndicesSize(void*, void*, void*, void*, size_t* bytes) { return zero(bytes); }
int cudnnGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* bytes) { return zero(bytes); }

// A descriptor's handle is its kind, plus one so that it is never null.
int cudnnBackendCreateDescriptor(int kind, intptr_t* handle) {
  *handle = kind + 1;
  return 0;
}

int cudnnBackendFinalize(intptr_t handle) {
  if (handle - 1 == execution_plan) stand_in::note("plan", "cudnn");
  return 0;
}

int cudnnBackendSetAttribute(intptr_t, int attribute, int, int64_t, const int* value) {
  if (attribute == heuristic_mode) stand_in::note("setting", "cudnn-heuristic-mode", *value);
  return 0;
}

// There is always one engine. It has no knobs, and needs no workspace.
int cudnnBackendGetAttribute(intptr_t, int attribute, int type, int64_t room, int64_t* count, void* value) {
  const bool single =
      attribute == heuristic_results || type == boolean || type == int64 || type == descriptor;
  if (count) *count = single && attribute != knobs && attribute != knob_choices;
  if (value && room && type == int64) zero(static_cast<int64_t*>(value));
  if (value && type == int32) zero(static_cast<int32_t*>(value));
  return 0;
}
}
