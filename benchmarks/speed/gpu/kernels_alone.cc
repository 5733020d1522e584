// Lets onnxruntime's CPU provider run our CUDA kernels, for machines that lack onnxruntime-gpu.
// The op library is handed a changed table of onnxruntime's functions, in which each tensor's address is that
// of a copy on the GPU. The CUDA runtime must be loaded already.
#include <dlfcn.h>

#include <chrono>
#include <deque>
#include <map>

#include "binding.h"

extern "C" {
int cudaMalloc(void**, size_t);
int cudaFree(void*);
int cudaMemcpy(void*, const void*, size_t, int direction);
int cudaDeviceSynchronize();
const char* cudaGetErrorString(int);
}

namespace {

using ap2::api;
constexpr int to_device = 1, to_host = 2;

struct Copy {
  void *host, *device;
  size_t bytes;
};

struct Op : ort::CustomOp {
  const ort::CustomOp* original;
};

struct Kernel {
  const ort::CustomOp* op;
  void* state;
};

ort::Api changed;
ort::Status* (*register_kernels)(ort::SessionOptions*, const ort::ApiBase*);
std::deque<Op> ops;
std::map<const ort::Value*, Copy> copies;  // of the node that is running
std::vector<const ort::Value*> outputs;
int repeats;
void (*on_timed)(const char* op, double seconds);

void check_cuda(int status) { ap2::require(status == 0, cudaGetErrorString(status)); }

ort::Status* data_on_gpu(ort::Value* tensor, void** address) {
  return ap2::guarded("copy", [&] {
    Copy& copy = copies[tensor];
    if (!copy.device) {
      ort::ElementType type;
      const int64_t* sizes;
      size_t rank;
      ap2::check(api->GetTensorElementTypeAndShapeDataReference(tensor, &type, &sizes, &rank));
      ap2::check(api->GetTensorMutableData(tensor, &copy.host));
      copy.bytes = ap2::size_of({sizes, sizes + rank}) * (type == ort::int64 ? 8 : 4);
      check_cuda(cudaMalloc(&copy.device, copy.bytes + 1));
      check_cuda(cudaMemcpy(copy.device, copy.host, copy.bytes, to_device));
    }
    *address = copy.device;
  });
}

ort::Status* compute(void* address, ort::Context* context) {
  const auto [op, state] = *static_cast<Kernel*>(address);
  ort::Status* status = ap2::guarded(op->GetName(op), [&, op = op, state = state] {
    const auto launch = [&](int times) {
      for (int i = 0; i < times; ++i) ap2::check(op->KernelComputeV2(state, context));
      check_cuda(cudaDeviceSynchronize());
    };
    launch(1);
    for (const ort::Value* output : outputs)
      check_cuda(cudaMemcpy(copies[output].host, copies[output].device, copies[output].bytes, to_host));
    const auto start = std::chrono::steady_clock::now();
    launch(repeats);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    on_timed(op->GetName(op), taken.count() / std::max(repeats, 1));
  });
  for (const auto& [tensor, copy] : copies) cudaFree(copy.device);
  copies.clear();
  outputs.clear();
  return status;
}

ort::Status* add_to_cpu_provider(ort::Domain* domain, const ort::CustomOp* original) {
  Op& op = ops.emplace_back(Op{*original, original});
  op.GetExecutionProviderType = [](const ort::CustomOp*) { return "CPUExecutionProvider"; };
  op.CreateKernelV2 = [](const ort::CustomOp* self, const ort::Api* table, const ort::KernelInfo* info,
                         void** address) {
    auto* kernel = new Kernel{static_cast<const Op*>(self)->original, nullptr};
    *address = kernel;
    return kernel->op->CreateKernelV2(kernel->op, table, info, &kernel->state);
  };
  op.KernelComputeV2 = compute;
  op.KernelDestroy = [](void* address) {
    auto* kernel = static_cast<Kernel*>(address);
    kernel->op->KernelDestroy(kernel->state);
    delete kernel;
  };
  return api->CustomOpDomain_Add(domain, &op);
}

}  // namespace

// Each node is launched `times` more times, and `timed` is told how long one launch took.
AP2_EXPORT void configure(const char* library, int times, decltype(on_timed) timed) {
  register_kernels = decltype(register_kernels)(dlsym(dlopen(library, RTLD_NOW), "RegisterCustomOps"));
  repeats = times;
  on_timed = timed;
}

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  changed = *(api = base->GetApi(ort::api_version));
  changed.CustomOpDomain_Add = add_to_cpu_provider;
  changed.GetTensorMutableData = data_on_gpu;
  changed.KernelContext_GetOutput = [](ort::Context* context, size_t index, const int64_t* sizes, size_t rank,
                                       ort::Value** tensor) {
    ort::Status* status = api->KernelContext_GetOutput(context, index, sizes, rank, tensor);
    if (!status) outputs.push_back(*tensor);
    return status;
  };
  changed.KernelContext_GetGPUComputeStream = [](const ort::Context*, void** stream) -> ort::Status* {
    *stream = nullptr;
    return nullptr;
  };
  static const ort::ApiBase changed_base{[](uint32_t) -> const ort::Api* { return &changed; }};
  return register_kernels(options, &changed_base);
}
