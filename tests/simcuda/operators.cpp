// Registers the simulated devices with a CPU build of torch. Copies are queued; other operators run on the CPU.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "state.h"

namespace simcuda {
namespace {

using at::Tensor;
using c10::Device;
using c10::IntArrayRef;
using c10::ScalarType;
template <typename T>
using Maybe = std::optional<T>;

// Set inside an operator whose own copies are not the program's, and so are not counted.
thread_local bool inside_kernel = false;

struct Kernel {
  bool outer = std::exchange(inside_kernel, true);
  Kernel() { shared.kernels += !outer; }
  ~Kernel() { inside_kernel = outer; }
};

// The same memory as a CPU tensor. Like queued work on a GPU, it does not keep that memory allocated.
Tensor on_host(const Tensor& tensor) {
  c10::InferenceMode ordinary(false);
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), at::TensorOptions().dtype(tensor.dtype()));
}

void count_copy(const Tensor& to, const Tensor& from, bool pinned) {
  if (inside_kernel) return;
  if (from.is_cpu()) {
    shared.uploads++;
    shared.uploaded_bytes += to.nbytes();
    shared.pageable_bytes += pinned ? 0 : to.nbytes();
  } else if (to.is_cpu()) {
    shared.downloads++;
    shared.downloaded_bytes += to.nbytes();
  } else {
    shared.kernels++;
  }
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || !to.numel()) return to;
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  bool crosses_bus = from.is_cpu() || to.is_cpu();
  auto pinned = crosses_bus ? pinned_block((from.is_cpu() ? from : to).const_data_ptr()) : nullptr;
  count_copy(to, from, pinned != nullptr);
  if (shared.drops_copies) return to;
  // Between devices, the source's stream makes the copy, after the target's stream and before its next work.
  Queue& queue = current_queue((from.is_cpu() ? to : from).device());
  Queue* peer = !crosses_bus && from.device() != to.device() ? &current_queue(to.device()) : nullptr;
  if (peer) Event::after(*peer).block(queue);
  enqueue(queue, [target = on_host(to), source = on_host(from), pinned] { target.copy_(source); });
  if (peer) Event::after(queue).block(*peer);
  if (crosses_bus && !(pinned && non_blocking)) drain(queue);
  return to;
}

// One kernel on CUDA's fast path, which takes dense tensors with one dtype and device, and lacks some dtypes.
void foreach_copy_(at::TensorList to, at::TensorList from, bool non_blocking) {
  TORCH_CHECK(!to.empty() && to.size() == from.size(), "Tensor lists must have the same, positive number of tensors");
  bool is_fast = true;
  for (size_t n = 0; n < to.size(); n++) {
    is_fast &= to[n].device() == to[0].device() && from[n].device() == to[0].device();
    is_fast &= to[n].dtype() == to[0].dtype() && from[n].dtype() == from[0].dtype();
    is_fast &= to[n].sizes() == from[n].sizes() && to[n].is_contiguous() && from[n].is_contiguous();
  }
  Maybe<Kernel> kernel;
  if (is_fast) {
    auto dtype = to[0].scalar_type();
    bool lacks = c10::isBarebonesUnsignedType(dtype) || dtype == at::kFloat8_e8m0fnu || dtype == at::kFloat4_e2m1fn_x2;
    TORCH_CHECK_NOT_IMPLEMENTED(!lacks, "\"foreach_tensor_copy\" not implemented for '", dtype, "'");
    kernel.emplace();
  }
  for (size_t n = 0; n < to.size(); n++) copy_(const_cast<Tensor&>(to[n]), from[n], non_blocking);
}

Tensor empty(IntArrayRef size, Maybe<ScalarType> dtype, Maybe<c10::Layout>, Maybe<Device> device, Maybe<bool> pin,
             Maybe<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(Device(CUDA, index_of(*device)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, Maybe<ScalarType> dtype, Maybe<c10::Layout>,
                     Maybe<Device> device, Maybe<bool>) {
  c10::DeviceGuard guard(Device(CUDA, index_of(*device)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef size, Maybe<c10::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t nbytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (nbytes > tensor.storage().nbytes()) {
    c10::DeviceGuard guard(tensor.device());
    tensor.storage().set_data_ptr_noswap(device_allocator.allocate(nbytes));
    tensor.storage().set_nbytes(nbytes);
  }
  return tensor;
}

// How the CPU fallback writes an in-place result. That lands late too.
Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  if (to.is_cpu()) return to.resize_(from.sizes()).copy_(from);
  resize_(to, from.sizes(), {});
  if (to.numel()) enqueue(current_queue(to.device()), [target = on_host(to), from] { target.copy_(on_host(from)); });
  return to;
}

Tensor& set_(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor to another device's");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return tensor;
}

Tensor& zero_(Tensor& tensor) {
  if (tensor.numel() && !shared.drops_copies) {
    enqueue(current_queue(tensor.device()), [target = on_host(tensor)] { target.zero_(); });
  }
  return tensor;
}

void check_one_device(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  bool takes_cpu_indices = name.starts_with("aten::index") && name != "aten::index_select";
  Maybe<Device> seen;
  auto check = [&](const c10::IValue& argument) {
    if (!argument.isTensor() || !argument.toTensor().defined()) return;
    auto& tensor = argument.toTensor();
    if (tensor.is_cpu() && (!tensor.dim() || (seen && takes_cpu_indices))) return;
    if (!seen) seen = tensor.device();
    TORCH_CHECK(*seen == tensor.device(), "Expected all tensors to be on the same device, but found ", *seen, " and ",
                tensor.device(), " in ", name);
  };
  for (auto& argument : arguments) {
    check(argument);
    if (argument.isList()) std::ranges::for_each(argument.toListRef(), check);
  }
}

// Where CUDA's arithmetic is known to differ: TF32 keeps ten bits of each factor.
void round_to_tf32(c10::IValue& factor) {
  auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  if (precision == at::Float32Precision::TF32 && factor.toTensor().scalar_type() == at::kFloat) {
    factor = factor.toTensor().contiguous().view(at::kInt).bitwise_and(-(1 << 13)).view(at::kFloat);
  }
}

// And it divides by a Python number by multiplying with the reciprocal.
Tensor divide(const Tensor& dividend, const Tensor& divisor) {
  Kernel kernel;
  if (divisor.is_cpu() && !divisor.dim() && dividend.scalar_type() == at::kFloat) {
    return dividend.mul(1.0f / divisor.item<float>());
  }
  check_one_device("aten::div", {dividend, divisor});
  return dividend.cpu().div(divisor.cpu()).to((dividend.is_cpu() ? divisor : dividend).device());
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(name != shared.missing_operator, name, " is not implemented for this device");
  size_t count = op.schema().arguments().size();
  check_one_device(name, torch::jit::last(*stack, count));
  shared.downloads += !inside_kernel && (name == "aten::_local_scalar_dense" || name == "aten::equal");
  Kernel kernel;
  if (name == "aten::mm" || name == "aten::addmm") {
    auto factors = stack->end() - count + (name == "aten::addmm");
    std::for_each(factors, factors + 2, round_to_tf32);
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_);
  library.impl("copy_", copy_);
  library.impl("_foreach_copy_", foreach_copy_);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("zero_", zero_);
  library.impl("div.Tensor", divide);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

}  // namespace
}  // namespace simcuda

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) { c10::SetAllocator(simcuda::CUDA, &simcuda::device_allocator); }
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return simcuda::shared.contexts >> device & 1; }
  bool isPinnedPtr(const void* address) const override { return simcuda::pinned_block(address) != nullptr; }
  Allocator* getPinnedMemoryAllocator() const override { return &simcuda::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &simcuda::device_allocator; }
  DeviceIndex deviceCount() const override { return simcuda::DEVICES; }
  DeviceIndex getCurrentDevice() const override { return simcuda::current_device; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void* simcuda_shared() { return &simcuda::shared; }

// Makes a device current without creating a context, as torch's MaybeSetDevice does.
extern "C" int simcuda_exchange_device(int device) {
  return device < 0 ? -1 : std::exchange(simcuda::current_device, device);
}
