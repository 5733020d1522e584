// Compiles only if ort_api.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include "ort_api.h"

#define SAME(type, member) static_assert(offsetof(ort::type, member) == offsetof(Ort##type, member))

SAME(ApiBase, GetApi);
SAME(Api, CreateStatus);
SAME(Api, CreateCustomOpDomain);
SAME(Api, CustomOpDomain_Add);
SAME(Api, AddCustomOpDomain);
SAME(Api, GetTensorMutableData);
SAME(Api, KernelInfoGetAttribute_float);
SAME(Api, KernelInfoGetAttribute_int64);
SAME(Api, KernelContext_GetInput);
SAME(Api, KernelContext_GetOutput);
SAME(Api, ReleaseStatus);
SAME(Api, KernelContext_GetGPUComputeStream);
SAME(Api, KernelContext_ParallelFor);
SAME(Api, GetTensorElementTypeAndShapeDataReference);
SAME(CustomOp, version);
SAME(CustomOp, CreateKernel);
SAME(CustomOp, GetName);
SAME(CustomOp, GetExecutionProviderType);
SAME(CustomOp, GetInputType);
SAME(CustomOp, GetInputTypeCount);
SAME(CustomOp, GetOutputType);
SAME(CustomOp, GetOutputTypeCount);
SAME(CustomOp, KernelCompute);
SAME(CustomOp, KernelDestroy);
SAME(CustomOp, GetInputCharacteristic);
SAME(CustomOp, GetOutputCharacteristic);
SAME(CustomOp, GetInputMemoryType);
SAME(CustomOp, CreateKernelV2);
SAME(CustomOp, KernelComputeV2);
SAME(CustomOp, InferOutputShapeFn);
SAME(CustomOp, GetStartVersion);
SAME(CustomOp, GetEndVersion);
SAME(CustomOp, GetMayInplace);
SAME(CustomOp, ReleaseMayInplace);

static_assert(sizeof(ort::CustomOp) == sizeof(OrtCustomOp));
static_assert(int(ort::float32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(ort::int64) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(int(ort::invalid_argument) == ORT_INVALID_ARGUMENT);
static_assert(INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0);
