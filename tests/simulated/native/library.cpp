// Registers the simulated device with torch, and gives device.py its books.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "collectives.h"

namespace sim {

using std::optional;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<DeviceGenerator>();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

at::Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                 optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator, DEVICE_KEYS,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
                         optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, DEVICE_KEYS,
                                           c10::dtype_or_default(dtype));
}

// As between the CPU and CUDA, `.data = x` may move a tensor.
bool may_share_data(const at::Tensor& a, const at::Tensor& b) {
  return !a.is_meta() && !b.is_meta();
}

REGISTER_ALLOCATOR(c10::kPrivateUse1, &device_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard)

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", may_share_data);

  // These only change how a tensor looks at its storage.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage",
               static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));

  // torch's own kernels for an unknown device would raise, or take many steps.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "index.Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

// Before any tensor subclass is asked, as for CUDA.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", may_share_data);
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // torch warns that its own kernels are overridden.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const char* name :
       {"allreduce_", "broadcast_", "reduce_", "allgather_", "_allgather_base_", "reduce_scatter_",
        "_reduce_scatter_base_", "allgather_into_tensor_coalesced_",
        "reduce_scatter_tensor_coalesced_", "alltoall_base_", "gather_", "scatter_", "send",
        "recv_", "barrier"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace sim

extern "C" {

void set_memory_limit(size_t bytes) { sim::memory_limit = bytes; }
size_t memory_limit() { return sim::memory_limit; }
size_t peak_bytes() { return sim::peak_bytes; }
void reset_peak() { sim::peak_bytes = sim::allocated_bytes; }
size_t pinned_blocks() { return sim::PinnedAllocator::count(); }
size_t allocated_bytes() { return sim::allocated_bytes; }
void use_generator(c10::GeneratorImpl* generator) {
  using Shared = c10::intrusive_ptr<c10::GeneratorImpl>;
  sim::default_generator = at::Generator(Shared::reclaim_copy(generator));
}
int collectives_in_progress() { return sim::collectives_in_progress; }
const char* races() { return sim::races.c_str(); }
void call_on_host_wait(void (*callback)(const char*)) { sim::on_host_wait = callback; }
}
