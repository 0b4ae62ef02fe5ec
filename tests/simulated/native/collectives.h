// Collectives under NCCL's rules. The data really travels, over gloo, as the call is made.
//
// A blocking collective is work on the current stream. An asynchronous one is work on a stream of
// its group, and `wait()` makes the current stream wait for that. Neither is a wait of the host.
#pragma once

#include <Python.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "operators.h"

namespace sim {

class DeviceWork : public c10d::Work {
 public:
  DeviceWork(StreamId stream, std::vector<at::Tensor> tensors, bool is_barrier)
      : stream_(stream), done_(clock_of(stream)), tensors_(std::move(tensors)),
        is_barrier_(is_barrier) {}

  // NCCL keeps the tensors of a collective that nobody waits for, until it is done.
  ~DeviceWork() override {
    for (at::Tensor& tensor : tensors_) {
      record_stream(tensor, c10::Stream(c10::Stream::UNSAFE, DEVICE, stream_));
    }
  }

  bool isCompleted() override { return false; }

  bool wait(std::chrono::milliseconds) override {
    make_stream_wait(current_stream, done_);
    if (is_barrier_) make_host_wait(done_, "barrier");
    tensors_.clear();
    return true;
  }

 private:
  StreamId stream_;
  Clock done_;
  std::vector<at::Tensor> tensors_;
  bool is_barrier_;
};

inline StreamId stream_of(const c10d::ProcessGroup* group) {
  static std::map<const c10d::ProcessGroup*, StreamId> streams;
  Lock lock(books);
  if (!streams.count(group)) streams[group] = new_stream();
  return streams[group];
}

// The same ranks and links, for CPU tensors. The group itself refuses those, as NCCL does.
inline c10::intrusive_ptr<c10d::ProcessGroup> for_host_tensors(c10d::ProcessGroup& group) {
  auto twin = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  twin->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, group.getBackend(DEVICE.type()));
  return twin;
}

inline void require_sendable(const at::Tensor& tensor) {
  TORCH_CHECK(is_on_device(tensor), "No backend type associated with device type cpu");
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  TORCH_CHECK_TYPE(tensor.scalar_type() != at::kShort, "NCCL does not support int16");
}

// torch calls a group that is written in Python with the GIL held. Other threads must go on.
struct WithoutGil {
  PyThreadState* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() {
    if (thread) PyEval_RestoreThread(thread);
  }
};

inline std::atomic<int> collectives_in_progress = 0;

inline void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  WithoutGil without_gil;
  BelowDispatcher below;
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue* arguments = &*(stack->end() - schema.arguments().size());
  c10::IValue& group_argument = arguments[*schema.argumentIndexWithName("process_group")];
  auto group = group_argument.toCustomClass<c10d::ProcessGroup>();
  group_argument = for_host_tensors(*group);

  auto async_op = schema.argumentIndexWithName("async_op");
  bool is_async = !async_op || arguments[*async_op].toBool();
  StreamId stream = is_async ? stream_of(group.get()) : current_stream;
  make_stream_wait(stream, clock_of(current_stream));
  Launch launch(schema.name(), stream);
  bool is_barrier = schema.name() == "c10d::barrier";
  bool is_flat = schema.name().starts_with("c10d::_");  // one tensor in, and one out
  c10::IValue outputs = arguments[0];
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      require_sendable(tensor);
      if (!is_barrier) launch.note(tensor, /*writes=*/i == 0 && schema.name() != "c10d::send");
      tensors.push_back(tensor);
      // NCCL looks only at the sizes in bytes, and lets the input be a part of the output.
      at::Tensor host = is_flat ? host_view(tensor).view(-1) : host_view(tensor);
      return i == 0 ? host : host.clone();
    });
  }

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  {
    collectives_in_progress++;
    auto done = c10::make_scope_exit([] { collectives_in_progress--; });
    stack->back().toCustomClass<c10d::Work>()->wait();
  }
  launch.finish();
  auto work = c10::make_intrusive<DeviceWork>(stream, std::move(tensors), is_barrier);
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
  if (schema.returns().size() == 2) *(stack->end() - 2) = outputs;
}

}  // namespace sim
