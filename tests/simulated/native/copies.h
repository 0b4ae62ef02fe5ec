// Copies, and the host memory that a non-blocking one uses until the host has waited for it.
#pragma once

#include <list>

#include "memory.h"

namespace sim {

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    Lock lock(books);
    void* data = c10::alloc_cpu(std::max<size_t>(size, 1));
    addresses.insert(data);
    return {data, data, &release, at::kCPU};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

  static bool owns(const void* data) {
    Lock lock(books);
    return addresses.count(data);
  }

  static size_t count() {
    Lock lock(books);
    return addresses.size();
  }

 private:
  static void release(void* data) {
    Lock lock(books);
    addresses.erase(data);
    c10::free_cpu(data);
  }

  static inline std::set<const void*> addresses;
};

inline PinnedAllocator pinned_allocator;

// A non-blocking copy that the host has not waited for.
struct HostCopy {
  at::Tensor host, values;
  Moment moment;
  bool is_to_host;
};

inline auto& host_copies = *new std::list<HostCopy>();  // It must outlive the allocators.

inline void fill_with_nan(const at::Tensor& host) {
  at::Tensor one = host.new_empty({});
  std::memset(one.data_ptr(), NAN_BYTE, one.nbytes());
  host.copy_(one);
}

inline bool have_equal_bytes(const at::Tensor& tensor, const at::Tensor& contiguous) {
  return !std::memcmp(tensor.contiguous().const_data_ptr(), contiguous.const_data_ptr(),
                      contiguous.nbytes());
}

// Autograd, and any mode of the user's, must not see the work of a kernel.
struct BelowDispatcher {
  c10::impl::ForceDispatchKeyGuard guard{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset |
                                     c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView)};
};

inline void finish_host_copies() {
  BelowDispatcher below;
  std::list<HostCopy> done;
  {
    Lock lock(books);
    for (auto copy = host_copies.begin(); copy != host_copies.end();) {
      auto next = std::next(copy);
      if (host_clock.is_after(copy->moment)) done.splice(done.end(), host_copies, copy);
      copy = next;
    }
  }
  for (const HostCopy& copy : done) {
    if (copy.is_to_host) {
      copy.host.copy_(copy.values);
    } else if (!have_equal_bytes(copy.host, copy.values)) {
      spoil(copy.moment, "The host wrote to pinned memory before its copy to the device");
    }
  }
}

// What a stream finds in host memory, which includes its own earlier copies to there.
inline at::Tensor as_seen_by_stream(const at::Tensor& host) {
  Lock lock(books);
  std::vector<at::Tensor> filled;
  for (const HostCopy& copy : host_copies) {
    bool has_arrived = copy.is_to_host && clocks[current_stream].is_after(copy.moment);
    if (has_arrived && copy.host.is_alias_of(host)) filled.push_back(copy.host.copy_(copy.values));
  }
  at::Tensor seen = host.clone(c10::MemoryFormat::Contiguous);
  for (const at::Tensor& tensor : filled) fill_with_nan(tensor);
  return seen;
}

inline void copy_to_host(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  Launch launch("a copy to the host");
  launch.note(source, /*writes=*/false);
  at::Tensor values = host_view(source).clone();
  if (launch.has_read_too_early()) fill_with_nan(values);
  launch.finish();
  if (non_blocking) {
    fill_with_nan(target);
    Lock lock(books);
    host_copies.push_back({target.alias(), values, launch.moment(), /*is_to_host=*/true});
  } else {
    make_host_wait(clock_of(current_stream), "copy");
    target.copy_(values);
  }
}

inline void copy_to_device(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  Launch launch("a copy to the device");
  launch.note(target, /*writes=*/true);
  at::Tensor values = as_seen_by_stream(source);
  host_view(target).copy_(values);
  launch.finish();
  if (!non_blocking) {
    make_host_wait(clock_of(current_stream), "copy");
  } else if (PinnedAllocator::owns(source.storage().data())) {  // Other memory is read at once.
    Lock lock(books);
    host_copies.push_back({source.alias(), values, launch.moment(), /*is_to_host=*/false});
  }
}

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  BelowDispatcher below;
  if (target.numel() == 0) return target;
  if (!is_on_device(target)) {
    copy_to_host(source, target, non_blocking);
  } else if (!is_on_device(source)) {
    copy_to_device(source, target, non_blocking);
  } else {
    Launch launch("a copy");
    launch.note(source, /*writes=*/false);
    launch.note(target, /*writes=*/true);
    if (!source.is_set_to(target)) host_view(target).copy_(host_view(source));
    launch.finish();
  }
  return target;
}

}  // namespace sim
