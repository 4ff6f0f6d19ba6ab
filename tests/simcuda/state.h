// Streams, events and memory of two simulated CUDA devices.
//
// Queued work runs as late as CUDA allows: only when something waits for it. So a missing wait gives wrong bytes
// every time, where a GPU would give them now and then.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

namespace simcuda {

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int DEVICES = 2;
// As in torch: the default stream, and a pool that is handed out in turn.
constexpr int STREAMS = 33;

// Shared with Python. `State` in device.py has the same fields and explains them.
struct Shared {
  std::atomic<int64_t> device_syncs, uploads, uploaded_bytes, pageable_bytes, downloads, downloaded_bytes, kernels;
  std::atomic<int64_t> allocated, peak, pinned, pinned_peak, pinned_allocations, streams, contexts;
  std::atomic<int64_t> capacity, pinned_capacity, drops_copies;
  char missing_operator[64];
};
inline Shared shared;

struct Queue {
  std::deque<std::function<void()>> work;
  int64_t queued = 0, done = 0;
};

struct PinnedBlock {
  size_t size;
  std::shared_ptr<void> memory;
};

// Never destroyed, since tensors may outlive static objects.
inline auto& mutex = *new std::recursive_mutex;
inline auto* queues = new Queue[DEVICES][STREAMS];
inline auto& free_blocks = *new std::map<std::tuple<int, int, size_t>, std::vector<void*>>;
inline auto& pinned_blocks = *new std::map<const char*, PinnedBlock>;
inline thread_local int current_device = 0;
inline thread_local int current_stream[DEVICES] = {};

inline int index_of(c10::Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < DEVICES, "CUDA error: invalid device ordinal");
  return index;
}

inline void create_context(int device) { shared.contexts |= 1 << device; }

inline Queue& current_queue(c10::Device device) {
  int index = index_of(device);
  create_context(index);
  return queues[index][current_stream[index]];
}

inline Queue& queue_of(const c10::Stream& stream) { return queues[stream.device_index()][stream.id()]; }

inline void enqueue(Queue& queue, std::function<void()> work) {
  std::lock_guard held(mutex);
  queue.work.push_back(std::move(work));
  queue.queued++;
}

inline void drain(Queue& queue, int64_t position = INT64_MAX) {
  std::lock_guard held(mutex);
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  while (queue.done < std::min(position, queue.queued)) {
    auto work = std::move(queue.work.front());
    queue.work.pop_front();
    work();
    queue.done++;
  }
}

struct Event {
  Queue* queue;
  int64_t position;

  static Event after(Queue& queue) {
    std::lock_guard held(mutex);
    return {&queue, queue.queued};
  }
  void synchronize() const { drain(*queue, position); }
  void block(Queue& other) const {
    enqueue(other, [*this] { synchronize(); });
  }
};

// Like torch's, it gives a freed block at once to the next request on the stream that allocated it.
struct DeviceAllocator : c10::Allocator {
  struct Block {
    void* data;
    size_t size;
    int device, stream;
  };

  c10::DataPtr allocate(size_t nbytes) override {
    std::lock_guard held(mutex);
    c10::Device device(CUDA, current_device);
    int64_t size = (nbytes + 511) / 512 * 512;
    TORCH_CHECK_WITH(OutOfMemoryError, !shared.capacity || shared.allocated + size <= shared.capacity,
                     "CUDA out of memory. Tried to allocate ", nbytes, " bytes");
    auto* block = new Block{nullptr, size_t(size), current_device, current_stream[current_device]};
    if (auto& freed = free_blocks[{block->device, block->stream, block->size}]; !freed.empty()) {
      block->data = freed.back();
      freed.pop_back();
    } else if (size) {
      block->data = aligned_alloc(512, size);
    }
    shared.peak = std::max<int64_t>(shared.peak, shared.allocated += size);
    if (size && !shared.drops_copies) {
      // What an earlier test left here may be the very values that this one expects.
      if (current_queue(device).work.empty()) memset(block->data, 0xFF, nbytes);
      // Stands for work that the block's last owner has queued.
      enqueue(current_queue(device), [data = block->data, nbytes] { memset(data, 0xFF, nbytes); });
    }
    return {block->data, block, release, device};
  }

  static void release(void* context) {
    std::lock_guard held(mutex);
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    free_blocks[{block->device, block->stream, block->size}].push_back(block->data);
    shared.allocated -= block->size;
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { memcpy(to, from, nbytes); }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    std::lock_guard held(mutex);
    TORCH_CHECK(!shared.pinned_capacity || shared.pinned + int64_t(nbytes) <= shared.pinned_capacity,
                "CUDA error: out of memory");
    void* data = aligned_alloc(4096, nbytes / 4096 * 4096 + 4096);
    pinned_blocks[static_cast<char*>(data)] = {nbytes, std::shared_ptr<void>(data, free)};
    shared.pinned_peak = std::max<int64_t>(shared.pinned_peak, shared.pinned += nbytes);
    shared.pinned_allocations++;
    create_context(current_device);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    std::lock_guard held(mutex);
    shared.pinned -= pinned_blocks.extract(static_cast<char*>(data)).mapped().size;
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { memcpy(to, from, nbytes); }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

// The pinned block around an address, or null. A queued copy holds it, as torch does not reuse it before.
inline std::shared_ptr<void> pinned_block(const void* address) {
  std::lock_guard held(mutex);
  auto* byte = static_cast<const char*>(address);
  auto next = pinned_blocks.upper_bound(byte);
  if (next == pinned_blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(next);
  return byte < start + block.size ? block.memory : nullptr;
}

// Creates a context wherever torch's CUDAGuardImpl calls cudaSetDevice, also to restore the thread's own device.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(CUDA, current_device); }
  void setDevice(Device device) const override { create_context(current_device = index_of(device)); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }

  static Stream stream(Device device, int id) { return Stream(Stream::UNSAFE, Device(CUDA, index_of(device)), id); }
  Stream getStream(Device device) const override { return stream(device, current_stream[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> next;
    shared.streams++;
    return stream(device, 1 + next++ % (STREAMS - 1));
  }
  Stream exchangeStream(Stream next) const override {
    auto old = getStream(next.device());
    current_stream[next.device_index()] = next.id();
    return old;
  }
  bool queryStream(const Stream& stream) const override {
    std::lock_guard held(mutex);
    return queue_of(stream).work.empty();
  }
  void synchronizeStream(const Stream& stream) const override { drain(queue_of(stream)); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    shared.device_syncs++;
    create_context(device);
    create_context(current_device);
    for (int id = STREAMS - 1; id >= 0; id--) drain(queues[device][id]);
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    create_context(current_device);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = Event::after(queue_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    create_context(current_device);
    if (event) static_cast<Event*>(event)->block(queue_of(stream));
  }
  bool queryEvent(void* event) const override {
    std::lock_guard held(mutex);
    auto* recorded = static_cast<Event*>(event);
    return !recorded || recorded->queue->done >= recorded->position;
  }
  void synchronizeEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->synchronize();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

}  // namespace simcuda
