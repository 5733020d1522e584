// The few parts of onnxruntime's stable C API that the ops use. No wheel ships its header, and the
// library needs no linking: it is handed a table of functions. `make check-ort-api` compares the layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

constexpr uint32_t api_version = 24;

struct Status;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct Context;
struct Value;
struct CustomOp;

enum ElementType : int { float32 = 1, int64 = 7 };
enum ErrorCode : int { invalid_argument = 2 };

struct Api {
  Status* (*CreateStatus)(ErrorCode, const char*);
  void* unused_1[25];
  Status* (*CreateCustomOpDomain)(const char*, Domain**);
  Status* (*CustomOpDomain_Add)(Domain*, const CustomOp*);
  Status* (*AddCustomOpDomain)(SessionOptions*, Domain*);
  void* unused_29[22];
  Status* (*GetTensorMutableData)(Value*, void**);
  void* unused_52[33];
  Status* (*KernelInfoGetAttribute_float)(const KernelInfo*, const char*, float*);
  Status* (*KernelInfoGetAttribute_int64)(const KernelInfo*, const char*, int64_t*);
  void* unused_87[3];
  Status* (*KernelContext_GetInput)(const Context*, size_t, const Value**);
  Status* (*KernelContext_GetOutput)(Context*, size_t, const int64_t*, size_t, Value**);
  void* unused_92[1];
  void (*ReleaseStatus)(Status*);
  void* unused_94[99];
  Status* (*KernelContext_GetGPUComputeStream)(const Context*, void**);
  void* unused_194[80];
  Status* (*KernelContext_ParallelFor)(const Context*, void (*)(void*, size_t), size_t, size_t, void*);
  void* unused_275[139];
  Status* (*GetTensorElementTypeAndShapeDataReference)(const Value*, ElementType*, const int64_t**, size_t*);
};

struct ApiBase {
  const Api* (*GetApi)(uint32_t);
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* unused_variadics[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, Context*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  void* unused_aliases[2];
};

}  // namespace ort
