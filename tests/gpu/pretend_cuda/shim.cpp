// Indexing and autograd ask torch's core for a CUDA device and its stream. This gives them one of each.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

struct OneDeviceGuard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  const Device device{kCUDA, 0};
  const Stream stream{Stream::DEFAULT, device};

  Device getDevice() const override { return device; }
  Device exchangeDevice(Device) const override { return device; }
  Stream getStream(Device) const noexcept override { return stream; }
  Stream getDefaultStream(Device) const override { return stream; }
  Stream exchangeStream(Stream) const noexcept override { return stream; }

  // All work is finished when its call returns, so an event has nothing to record or to wait for.
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

// torch looks its hooks up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceGuard)
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
