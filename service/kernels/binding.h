// Presents a C++ class to onnxruntime as a custom op.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ort_api.h"

#define AP2_EXPORT extern "C" __attribute__((visibility("default")))

namespace ap2 {

using Shape = std::vector<int64_t>;

inline const ort::Api* api = nullptr;

// Failures travel as exceptions, and become a status again before they reach onnxruntime.
struct Failure {
  ort::Status* status;
};

inline void check(ort::Status* status) {
  if (status) throw Failure{status};
}

inline void require(bool holds, const char* requirement) {
  if (!holds) throw std::invalid_argument(requirement);
}

template <class Action>
ort::Status* guarded(const char* name, Action action) {
  try {
    action();
    return nullptr;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    return api->CreateStatus(ort::invalid_argument, (std::string(name) + ": " + error.what()).c_str());
  }
}

inline int64_t size_of(const Shape& shape, size_t first_axis = 0) {
  return std::accumulate(shape.begin() + first_axis, shape.end(), int64_t{1}, std::multiplies<>());
}

struct Attributes {
  const ort::KernelInfo* info;

  float real(const char* name) const {
    float value;
    check(api->KernelInfoGetAttribute_float(info, name, &value));
    return value;
  }

  int64_t whole(const char* name) const {
    int64_t value;
    check(api->KernelInfoGetAttribute_int64(info, name, &value));
    return value;
  }

  float rate(const char* name) const {
    const float value = real(name);
    require(value >= 0 && value < 1, "a dropout rate must be at least 0 and below 1");
    return value;
  }

  // Only a graph lowered to the blocked layout has this attribute.
  int64_t block() const {
    int64_t value = 1;
    if (ort::Status* missing = api->KernelInfoGetAttribute_int64(info, "block", &value))
      api->ReleaseStatus(missing);
    require(value > 0 && value <= 64 && (value & (value - 1)) == 0, "block must be a power of two up to 64");
    return value;
  }
};

// One execution of one node.
struct Call {
  ort::Context* context;
  Shape shape = shape_of(0);

  Shape shape_of(size_t index) const {
    const auto [begin, end] = dimensions(value(index));
    return Shape(begin, end);
  }

  // Naming the shape that the kernel will read makes reading out of bounds impossible.
  template <class Element = float>
  const Element* input(size_t index, const Shape& expected) const {
    const ort::Value* tensor = value(index);
    const auto [begin, end] = dimensions(tensor);
    require(std::equal(begin, end, expected.begin(), expected.end()),
            "the shapes of the inputs do not match");
    return static_cast<const Element*>(data(const_cast<ort::Value*>(tensor)));
  }

  float* output(size_t index, const Shape& sizes) const {
    ort::Value* tensor;
    check(api->KernelContext_GetOutput(context, index, sizes.data(), sizes.size(), &tensor));
    require(tensor, "every output needs a name");
    return static_cast<float*>(data(tensor));
  }

 private:
  const ort::Value* value(size_t index) const {
    const ort::Value* tensor;
    check(api->KernelContext_GetInput(context, index, &tensor));
    require(tensor, "an input is missing");
    return tensor;
  }

  static std::pair<const int64_t*, const int64_t*> dimensions(const ort::Value* tensor) {
    ort::ElementType type;
    const int64_t* first;
    size_t rank;
    check(api->GetTensorElementTypeAndShapeDataReference(tensor, &type, &first, &rank));
    return {first, first + rank};
  }

  static void* data(ort::Value* tensor) {
    void* address;
    check(api->GetTensorMutableData(tensor, &address));
    return address;
  }
};

// An Op checks shapes and describes a job. A Backend runs jobs on one provider.
template <class Backend, class Op>
ort::CustomOp describe() {
  struct Kernel {
    Op op;
    Backend backend;
  };
  using Self = const ort::CustomOp*;
  ort::CustomOp op{};
  op.version = ort::api_version;
  op.GetName = [](Self) { return Op::name; };
  op.GetExecutionProviderType = [](Self) { return Backend::provider; };
  op.GetInputTypeCount = [](Self) { return std::size(Op::inputs); };
  op.GetInputType = [](Self, size_t index) { return Op::inputs[index]; };
  op.GetOutputTypeCount = [](Self) { return Op::outputs; };
  op.GetOutputType = [](Self, size_t) { return ort::float32; };
  // Zero means "required" and "in the provider's own memory".
  op.GetInputCharacteristic = op.GetOutputCharacteristic =
      op.GetInputMemoryType = [](Self, size_t) { return 0; };
  op.GetStartVersion = op.GetEndVersion = [](Self) { return 1; };
  op.CreateKernelV2 = [](Self, const ort::Api*, const ort::KernelInfo* info, void** kernel) {
    return guarded(Op::name, [&] { *kernel = new Kernel{Op(Attributes{info}), Backend()}; });
  };
  op.KernelComputeV2 = [](void* address, ort::Context* context) {
    const Kernel& kernel = *static_cast<Kernel*>(address);
    return guarded(Op::name, [&] { kernel.op.compute(Call{context}, kernel.backend); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  // The first `in_place` outputs may each overwrite the input of the same number. Fresh memory would have to
  // be fetched, often out of another core's cache.
  if constexpr (Backend::on_host && Op::in_place > 0) {
    op.GetMayInplace = [](int** inputs, int** outputs) {
      static int numbers[] = {0, 1};
      static_assert(Op::in_place <= std::size(numbers));
      *inputs = *outputs = numbers;
      return Op::in_place;
    };
    op.ReleaseMayInplace = [](int*, int*) {};
  }
  return op;
}

template <class Backend, class... Ops>
ort::Status* register_ops(ort::SessionOptions* options, const ort::ApiBase* base) {
  static const ort::Api* const table = api = base->GetApi(ort::api_version);
  if (!table)
    return base->GetApi(1)->CreateStatus(ort::invalid_argument, "onnxruntime is too old for ai.ap2");
  return guarded("ai.ap2", [&] {
    // Sessions keep pointers to these, so they live as long as the process.
    static const ort::CustomOp ops[] = {describe<Backend, Ops>()...};
    static ort::Domain* const domain = [] {
      ort::Domain* created;
      check(table->CreateCustomOpDomain("ai.ap2", &created));
      for (const ort::CustomOp& op : ops) check(table->CustomOpDomain_Add(created, &op));
      return created;
    }();
    check(table->AddCustomOpDomain(options, domain));
  });
}

}  // namespace ap2
