// Any operator, by running its CPU kernel on the device's memory under the rules of a GPU.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "copies.h"

namespace sim {

inline const c10::DispatchKeySet DEVICE_KEYS(c10::DispatchKey::PrivateUse1);

// The host needs their result, or its size.
inline const std::set<std::string> WAITING_OPERATORS = {
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",
    "aten::_unique2",            "aten::bincount", "aten::unique_dim", "aten::unique_consecutive",
};

struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator() {
    device_ = DEVICE;
    key_set_ = DEVICE_KEYS;
  }
};

inline at::Generator default_generator;  // device.py sets it.

// While it lives, CPU kernels draw from a generator of the device.
class DrawingFrom {
 public:
  explicit DrawingFrom(at::Generator generator) : generator_(std::move(generator)) {
    TORCH_CHECK(generator_.device() == DEVICE, "Expected a generator of the simulated device.");
    swap_states();
  }
  ~DrawingFrom() { swap_states(); }

 private:
  void swap_states() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Tensor state = cpu.get_state();
    cpu.set_state(generator_.get_state());
    generator_.set_state(state);
  }

  at::Generator generator_;
};

// The value, with `change` applied to each tensor in it.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

inline const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                                std::optional<c10::MemoryFormat> = std::nullopt) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

inline at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset,
                               at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  return tensor;
}

// One call: its tensors go to the CPU kernel as host views, and its results come back.
class Call {
 public:
  explicit Call(std::string name) : name_(std::move(name)), launch_(name_) {}

  at::Tensor argument(const at::Tensor& tensor, const c10::Argument& declared) {
    bool writes = declared.alias_info() && declared.alias_info()->isWrite();
    bool is_index = declared.name() == "indices" && declared.type()->cast<c10::ListType>();
    must_wait_ |= is_index && (tensor.scalar_type() == at::kBool || !is_on_device(tensor));
    if (!is_on_device(tensor)) {
      TORCH_CHECK(is_index || (tensor.dim() == 0 && !writes),
                  "Expected all tensors to be on the same device, but found sim:0 and ",
                  tensor.device(), " in ", name_);
      return tensor;
    }
    launch_.note(tensor, writes);
    views_.push_back({host_view(tensor), tensor, writes});
    return views_.back().host;
  }

  // A kernel may give its `out` argument another size.
  void take_resized() {
    for (auto& [host, device, is_written] : views_) {
      if (is_written && (host.sizes() != device.sizes() || host.strides() != device.strides())) {
        at::Tensor values = host.clone();
        host_view(sim::resize(device, values.sizes())).copy_(values);
        launch_.note(device, /*writes=*/true);
      }
    }
  }

  at::Tensor result(const at::Tensor& host) {
    for (const View& view : views_) {
      if (view.host.is_same(host)) return view.device;
    }
    at::Tensor device = at::detail::empty_strided_generic(
        host.sizes(), host.strides(), &device_allocator, DEVICE_KEYS, host.scalar_type());
    host_view(device).copy_(host);
    launch_.note(device, /*writes=*/true);
    return device;
  }

  void finish(torch::jit::Stack* stack) {
    if (launch_.has_read_too_early() && !stack->empty() && stack->back().isDouble()) {
      stack->back() = std::nan("");  // the result of `item()`
    }
    launch_.finish();
    if (must_wait_ || WAITING_OPERATORS.count(name_)) make_host_wait(clock_of(current_stream), name_);
  }

 private:
  struct View {
    at::Tensor host, device;
    bool is_written;
  };

  std::string name_;
  Launch launch_;
  std::vector<View> views_;
  bool must_wait_ = false;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  BelowDispatcher below;
  const c10::FunctionSchema& schema = op.schema();
  Call call(schema.name());
  at::Generator generator = default_generator;
  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& declared : schema.arguments()) {
    if (value->isGenerator()) {
      generator = std::exchange(*value, c10::IValue()).toGenerator();
    } else if (value->isDevice()) {
      *value = c10::Device(at::kCPU);
    } else {
      *value = map_tensors(*value, [&](const at::Tensor& t) { return call.argument(t, declared); });
    }
    ++value;
  }
  std::optional<DrawingFrom> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.take_resized();
  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const at::Tensor& tensor) { return call.result(tensor); });
  }
  call.finish(stack);
}

}  // namespace sim
