// The device's memory, and the races on it.
//
// A race is two uses of the same bytes, one of them a write, of which neither has waited for the
// other. The work that could have lost the race gets NaN for its results.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <set>

#include "streams.h"

namespace sim {

constexpr int NAN_BYTE = 0xFF;  // NaN in every floating-point type, and -1 in the integers

struct Use {
  size_t begin, end;  // in bytes
  bool writes;
  Moment moment;
  std::string operation;
};

struct Block {
  char* data;
  size_t size;
  StreamId stream;  // As in CUDA's caching allocator, only this one gets the block again.
  std::vector<Use> uses;
  std::set<StreamId> recorded_streams;
};

inline std::map<const void*, Block> blocks;
// By the stream that may get the memory again: other streams' uses of the blocks that were freed.
inline std::map<StreamId, std::vector<Use>> uses_of_freed_blocks;
inline size_t allocated_bytes = 0, peak_bytes = 0, memory_limit = SIZE_MAX;
inline std::string races;  // a line for each

// Fill with NaN all that a stream has written from this moment on.
inline void spoil(Moment from, const std::string& race) {
  Lock lock(books);
  races += race + "\n";
  for (auto& [address, block] : blocks) {
    for (const Use& use : block.uses) {
      if (use.writes && use.moment.stream == from.stream && use.moment.tick >= from.tick) {
        std::memset(block.data + use.begin, NAN_BYTE, use.end - use.begin);
      }
    }
  }
}

inline std::string describe(const Use& use) {
  return use.operation + " on stream " + std::to_string(use.moment.stream);
}

// One operation, as it goes onto a stream. Tell it of each tensor, and then call `finish`.
class Launch {
 public:
  Launch(std::string operation, StreamId stream = current_stream)
      : operation_(std::move(operation)), moment_(enqueue(stream)) {}

  Moment moment() const { return moment_; }
  bool has_read_too_early() const { return has_read_too_early_; }

  void note(const at::Tensor& tensor, bool writes) {
    Lock lock(books);
    auto found = blocks.find(tensor.storage().data());
    if (tensor.numel() == 0 || found == blocks.end()) return;
    Use use = use_of(tensor, writes);
    const Clock& clock = clocks[moment_.stream];
    std::vector<Use>& uses = found->second.uses;
    for (const Use& earlier : uses) {
      bool overlaps = earlier.begin < use.end && use.begin < earlier.end;
      if (overlaps && (writes || earlier.writes) && !clock.is_after(earlier.moment)) {
        std::string race = describe(use) + " did not wait for " + describe(earlier);
        losers_.emplace_back(earlier.writes ? moment_ : earlier.moment, race);
        has_read_too_early_ |= !writes;
      }
    }
    std::erase_if(uses, [&](const Use& earlier) {
      bool is_covered = use.begin <= earlier.begin && earlier.end <= use.end;
      bool is_replaced = is_covered && (writes || !earlier.writes) && clock.is_after(earlier.moment);
      return is_replaced || host_clock.is_after(earlier.moment);
    });
    uses.push_back(use);
  }

  void finish() {
    for (auto& [moment, race] : losers_) spoil(moment, race);
  }

 private:
  Use use_of(const at::Tensor& tensor, bool writes) const {
    size_t first = tensor.storage_offset(), last = first;
    for (int dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    size_t width = tensor.element_size();
    return {first * width, (last + 1) * width, writes, moment_, operation_};
  }

  std::string operation_;
  Moment moment_;
  std::vector<std::pair<Moment, std::string>> losers_;
  bool has_read_too_early_ = false;
};

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, DEVICE};
    Lock lock(books);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated_bytes + size <= memory_limit,
                     "The simulated device is out of memory. Tried to allocate ", size, " bytes.");
    reuse_freed_blocks();
    char* data = static_cast<char*>(c10::alloc_cpu(size));
    std::memset(data, NAN_BYTE, size);
    blocks[data] = Block{data, size, current_stream};
    allocated_bytes += size;
    peak_bytes = std::max(peak_bytes, allocated_bytes);
    return {data, data, &release, DEVICE};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

 private:
  // The worst that a caching allocator may do is to hand out at once all that was freed.
  static void reuse_freed_blocks() {
    for (const Use& use : std::exchange(uses_of_freed_blocks[current_stream], {})) {
      if (!clock_of(current_stream).is_after(use.moment)) {
        std::string stream = std::to_string(current_stream);
        spoil(use.moment, "Stream " + stream + " reused memory before " + describe(use));
      }
    }
  }

  static void release(void* data) {
    Lock lock(books);
    Block& block = blocks.at(data);
    for (const Use& use : block.uses) {
      StreamId user = use.moment.stream;
      if (user != block.stream && !block.recorded_streams.count(user)) {
        uses_of_freed_blocks[block.stream].push_back(use);
      }
    }
    allocated_bytes -= block.size;
    blocks.erase(data);
    c10::free_cpu(data);
  }
};

inline DeviceAllocator device_allocator;

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Lock lock(books);
  auto found = blocks.find(tensor.storage().data());
  if (found != blocks.end()) found->second.recorded_streams.insert(stream.id());
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr data = device_allocator.allocate(size);
  if (size && storage.data()) {
    std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

inline bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == DEVICE.type();
}

// The same memory as a CPU tensor, for a CPU kernel to work on.
inline at::Tensor host_view(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(tensor.numel() == 0 || storage.nbytes(), "The storage of this tensor was freed.");
  auto let_go = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), let_go, at::kCPU);
  c10::Storage borrowed(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                        c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace sim
