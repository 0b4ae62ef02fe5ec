// Streams, events, and the order of the work on them.
//
// Every operation really runs at once. But it *counts* as done only for those who have waited for
// it: each stream, each event and the host has a vector clock, which says how much of every
// stream's work it is sure to come after. memory.h turns what is not so ordered into NaN.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

inline const c10::Device DEVICE(c10::kPrivateUse1, 0);
using StreamId = c10::StreamId;

// One piece of work: the `tick`th on its stream.
struct Moment {
  StreamId stream;
  uint64_t tick;
};

class Clock {
 public:
  bool is_after(Moment moment) const {
    auto found = ticks_.find(moment.stream);
    return found != ticks_.end() && found->second >= moment.tick;
  }
  void join(const Clock& other) {
    for (auto [stream, tick] : other.ticks_) ticks_[stream] = std::max(ticks_[stream], tick);
  }
  Moment advance(StreamId stream) { return {stream, ++ticks_[stream]}; }

 private:
  std::map<StreamId, uint64_t> ticks_;
};

// It guards all the books of the device. Nobody may call Python while holding it.
inline std::recursive_mutex books;
using Lock = std::lock_guard<std::recursive_mutex>;

inline std::map<StreamId, Clock> clocks;
inline Clock host_clock;
inline StreamId last_stream = 0;
inline thread_local StreamId current_stream = 0;
inline void (*on_host_wait)(const char* cause) = nullptr;

inline void finish_host_copies();  // in copies.h

inline StreamId new_stream() {
  Lock lock(books);
  return ++last_stream;
}

inline Clock clock_of(StreamId stream) {
  Lock lock(books);
  clocks[stream].join(host_clock);
  return clocks[stream];
}

inline void make_stream_wait(StreamId stream, const Clock& work) {
  Lock lock(books);
  clocks[stream].join(work);
}

inline Moment enqueue(StreamId stream) {
  Lock lock(books);
  clocks[stream].join(host_clock);
  return clocks[stream].advance(stream);
}

inline void make_host_wait(const Clock& work, const std::string& cause) {
  {
    Lock lock(books);
    host_clock.join(work);
  }
  finish_host_copies();
  if (on_host_wait) on_host_wait(cause.c_str());
}

// What torch.Stream, torch.Event and autograd call. An event is a Clock.
class DeviceGuard : public c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream stream_for(StreamId id) { return Stream(Stream::UNSAFE, DEVICE, id); }

 public:
  c10::DeviceType type() const override { return DEVICE.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return DEVICE; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return stream_for(current_stream); }
  Stream getDefaultStream(Device) const override { return stream_for(0); }
  Stream getNewStream(Device, int) const override { return stream_for(new_stream()); }
  Stream exchangeStream(Stream stream) const override {
    return stream_for(std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(*event);
    *event = new Clock(clock_of(stream.id()));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) make_stream_wait(stream.id(), *static_cast<Clock*>(event));
  }

  // The device is as slow as it may be: a look never finds its work done.
  bool queryEvent(void*) const override { return false; }
  bool queryStream(const Stream&) const override { return false; }

  void synchronizeEvent(void* event) const override {
    if (event) make_host_wait(*static_cast<Clock*>(event), "event");
  }
  void synchronizeStream(const Stream& stream) const override {
    make_host_wait(clock_of(stream.id()), "stream");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock everything;
    {
      Lock lock(books);
      for (auto& [stream, clock] : clocks) everything.join(clock);
    }
    make_host_wait(everything, "device");
  }
};

}  // namespace sim
