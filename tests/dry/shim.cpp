// Makes torch's CPU build believe in one CUDA device with one stream. This is all private ABI.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <set>

using namespace c10;

static const Device GPU(DeviceType::CUDA, 0);
static const Stream STREAM(Stream::DEFAULT, GPU);

// Autograd's engine asks for streams and events. Work is done at once, so there is never anything to wait for.
struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return STREAM; }
  Stream getDefaultStream(Device) const override { return STREAM; }
  Stream getNewStream(Device, int) const override { return STREAM; }
  Stream exchangeStream(Stream) const noexcept override { return STREAM; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// Pinned memory is ordinary memory whose address is remembered.
static std::mutex& pinned_lock = *new std::mutex;
static std::set<const void*>& pinned = *new std::set<const void*>;

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size + 1);  // so that an empty tensor has an address too
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned.insert(data);
    return {data, data, release, Device(DeviceType::CPU)};
  }
  static void release(void* data) {
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned.erase(data);
    free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> guard(pinned_lock);
    return pinned.count(data);
  }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
};

// Gives access to a protected member.
struct OpenTensor : TensorImpl {
  void set_device(Device device) { device_opt_ = device; }
};

static Device device_named(const char* kind) { return std::string(kind) == "cuda" ? GPU : Device(kind); }

extern "C" void install() {
  impl::registerDeviceGuard(DeviceType::CUDA, new Guard);
  // torch has made its hooks already. They are overwritten in place, since both hold only a vtable pointer.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

extern "C" void label_storage(StorageImpl* storage, const char* kind) {
  DataPtr& data = storage->_mutable_data_ptr_no_checks();
  // Meta storages have no address, but FSDP compares those of CUDA's. They get one that nothing reads.
  static uintptr_t last_address = 0;
  if (data.device().is_meta() && !data.get()) {
    last_address += 1 << 20;
    data = DataPtr(reinterpret_cast<void*>(last_address), data.device());
  }
  data.unsafe_set_device(device_named(kind));
}

extern "C" void label_tensor(TensorImpl* tensor, const char* kind) {
  tensor->_change_backend_component_keys(device_named(kind));
  static_cast<OpenTensor*>(tensor)->set_device(device_named(kind));
  label_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), kind);
}
