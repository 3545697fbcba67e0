//! Each GPU's context, and the kernels that are loaded in it.

use super::compile::{Kernel, cubin};
use super::driver::{Driver, Handle, PoolProperties, call, driver};
use super::{staging::Staging, status::Records};
use crate::{Error, Result};
use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int};
use std::marker::PhantomData;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

const OLDEST_ARCHITECTURE: u32 = 75;
/// The first with FP8.
pub const FP8_ARCHITECTURE: u32 = 89;
/// Freed workspace that the easy calls keep for their next run. It holds a head's chunk.
const POOL_RETAINS: u64 = 1 << 30;

/// An NVIDIA GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// The compute capability times ten: 90 for `sm_90`.
    pub architecture: u32,
    /// Bytes of memory.
    pub memory: usize,
}

/// The GPUs that the driver shows, by ordinal. It creates no context.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    let driver = driver()?;
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    (0..count).map(|ordinal| Ok(describe(driver, ordinal)?.1)).collect()
}

fn describe(driver: &Driver, ordinal: c_int) -> Result<(c_int, GpuInfo)> {
    const CAPABILITY_MAJOR: c_int = 75;
    const CAPABILITY_MINOR: c_int = 76;
    let (mut device, mut major, mut minor, mut memory, mut name) = (0, 0, 0, 0, [0u8; 256]);
    // SAFETY: the pointers are to live values, and the name's last byte stays NUL.
    unsafe {
        call!(driver, cuDeviceGet(&mut device, ordinal))?;
        call!(driver, cuDeviceGetAttribute(&mut major, CAPABILITY_MAJOR, device))?;
        call!(driver, cuDeviceGetAttribute(&mut minor, CAPABILITY_MINOR, device))?;
        call!(driver, cuDeviceTotalMem_v2(&mut memory, device))?;
        call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    Ok((device, GpuInfo { name, architecture: (major * 10 + minor) as u32, memory }))
}

/// A loaded kernel. Modules are never unloaded, because captured graphs refer to them.
#[derive(Clone, Copy, Debug)]
pub struct Function<K> {
    pub(super) handle: Handle,
    kernel: PhantomData<K>,
}

/// One GPU's primary context, retained for the life of the process.
pub struct Gpu {
    pub ordinal: usize,
    pub name: String,
    pub architecture: u32,
    /// The most shared memory that a block can have, in bytes.
    pub shared_limit: usize,
    pub multiprocessors: usize,
    pub(super) driver: &'static Driver,
    pub(super) context: Handle,
    pub(super) records: Records,
    pub(super) staging: Staging,
    /// For each kernel type `K`, a `HashMap<K, Function<K>>`.
    functions: RwLock<HashMap<TypeId, Box<dyn Any + Send + Sync>>>,
    compiling: Mutex<()>,
    pool: Mutex<Handle>,
    pub(super) cublaslt: Mutex<Handle>,
    pub(super) cudnn: Mutex<Handle>,
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "cuda:{}", self.ordinal)
    }
}

/// No lock here guards an invariant that a panic could break.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: LazyLock<Result<Vec<OnceLock<Gpu>>>> =
            LazyLock::new(|| Ok(gpus()?.iter().map(|_| OnceLock::new()).collect()));
        let all = GPUS.as_ref().map_err(Error::clone)?;
        let slot = all.get(ordinal).ok_or_else(|| {
            Error::Unavailable(format!("there is no cuda:{ordinal}: the driver shows {} GPU(s)", all.len()))
        })?;
        match slot.get() {
            Some(gpu) => Ok(gpu),
            // A failure is not kept: memory for a context may be free next time.
            None => Self::open(ordinal).map(|gpu| slot.get_or_init(|| gpu)),
        }
    }

    fn open(ordinal: usize) -> Result<Self> {
        let driver = driver()?;
        let (device, GpuInfo { name, architecture, .. }) = describe(driver, ordinal as c_int)?;
        if architecture < OLDEST_ARCHITECTURE {
            return Err(Error::Unavailable(format!(
                "{name} is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} or later"
            )));
        }
        const SHARED_MEMORY_ON_REQUEST: c_int = 97;
        const MULTIPROCESSOR_COUNT: c_int = 16;
        let (mut context, mut shared_limit, mut multiprocessors) = (Handle::default(), 0, 0);
        // SAFETY: the pointers are to live values.
        unsafe {
            call!(driver, cuDeviceGetAttribute(&mut shared_limit, SHARED_MEMORY_ON_REQUEST, device))?;
            call!(driver, cuDeviceGetAttribute(&mut multiprocessors, MULTIPROCESSOR_COUNT, device))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self {
            ordinal,
            name,
            architecture,
            shared_limit: shared_limit as usize,
            multiprocessors: multiprocessors as usize,
            driver,
            context,
            records: Records::default(),
            staging: Staging::default(),
            functions: RwLock::default(),
            compiling: Mutex::default(),
            pool: Mutex::default(),
            cublaslt: Mutex::default(),
            cudnn: Mutex::default(),
        })
    }

    /// Refuses `what` on a GPU before `sm_{least}`.
    pub fn require(&self, what: &str, least: u32) -> Result {
        if self.architecture >= least {
            return Ok(());
        }
        Err(Error::Unsupported(format!("{what} needs sm_{least} or later, and {self:?} is sm_{}", self.architecture)))
    }

    /// Whether a kernel can start before the one ahead of it ends. Graphs record that since CUDA 12.3.
    pub(super) fn overlaps_launches(&self) -> bool {
        self.architecture >= 90 && self.driver.info.version >= (12, 3)
    }

    /// Runs `work` with this GPU's context current, and leaves the thread's context as it was.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = Handle::default();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }?;
        if current == self.context {
            return work();
        }
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.context)) }?;
        let result = work();
        // SAFETY: it pops what was pushed above.
        unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut current)) }?;
        result
    }

    /// [`Self::enter`], for calls that touch no stream and must work while one is being captured.
    pub fn set_up<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(|| self.driver.outside_capture(work))
    }

    /// Locks a slot for a handle that lasts as long as the process, and fills it at the first use.
    pub(super) fn lasting<'a>(
        &self,
        slot: &'a Mutex<Handle>,
        create: impl FnOnce(&mut Handle) -> Result,
    ) -> Result<MutexGuard<'a, Handle>> {
        let (mut slot, mut handle) = (lock(slot), Handle::default());
        if *slot == Handle::default() {
            self.set_up(|| create(&mut handle))?;
            *slot = handle;
        }
        Ok(slot)
    }

    /// Loads the kernels. Those that are new to the process compile side by side.
    pub fn load<K: Kernel, const N: usize>(&self, kernels: [K; N]) -> Result<[Function<K>; N]> {
        loop {
            let found = self.loaded(kernels);
            if found.iter().all(Option::is_some) {
                return Ok(found.map(|function| function.expect("all were found")));
            }
            let _alone = lock(&self.compiling);
            let missing = kernels.into_iter().zip(self.loaded(kernels)).filter(|(_, found)| found.is_none());
            std::thread::scope(|scope| {
                let builds: Vec<_> = missing
                    .map(|(kernel, _)| (kernel, scope.spawn(move || cubin(kernel, self.architecture))))
                    .collect();
                builds.into_iter().try_for_each(|(kernel, build)| {
                    self.insert(kernel, &build.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
                })
            })?;
        }
    }

    fn loaded<K: Kernel, const N: usize>(&self, kernels: [K; N]) -> [Option<Function<K>>; N] {
        let functions = self.functions.read().unwrap_or_else(PoisonError::into_inner);
        let table = functions.get(&TypeId::of::<K>()).and_then(|table| table.downcast_ref::<HashMap<K, Function<K>>>());
        kernels.map(|kernel| table?.get(&kernel).copied())
    }

    fn insert<K: Kernel>(&self, kernel: K, cubin: &[u8]) -> Result {
        const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
        let name = CString::new(kernel.name()).expect("names have no NUL");
        let (mut module, mut handle) = (Handle::default(), Handle::default());
        // SAFETY: the image is NVRTC's, checksummed if it came from disk.
        let load = || unsafe {
            call!(self.driver, cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            call!(self.driver, cuModuleGetFunction(&mut handle, module, name.as_ptr()))?;
            call!(self.driver, cuFuncSetAttribute(handle, MAX_DYNAMIC_SHARED_BYTES, self.shared_limit as c_int))
        };
        self.set_up(load)?;
        let mut functions = self.functions.write().unwrap_or_else(PoisonError::into_inner);
        let table = functions.entry(TypeId::of::<K>()).or_insert_with(|| Box::new(HashMap::<K, Function<K>>::new()));
        let table = table.downcast_mut::<HashMap<K, Function<K>>>().expect("tables are keyed by their type");
        table.insert(kernel, Function { handle, kernel: PhantomData });
        Ok(())
    }

    /// Our own memory pool. The device's default one gives everything back at each
    /// synchronisation, and its settings belong to the application.
    pub(super) fn pool(&self) -> Result<Handle> {
        const RELEASE_THRESHOLD: c_int = 4;
        let pinned_on_device = PoolProperties {
            allocation_type: 1,
            handle_types: 0,
            location_type: 1,
            location_id: self.ordinal as c_int,
            reserved: [0; 9],
        };
        let mut threshold = POOL_RETAINS;
        // SAFETY: the pointers are to live values of the types that the driver expects.
        let pool = self.lasting(&self.pool, |pool| unsafe {
            call!(self.driver, cuMemPoolCreate(pool, &pinned_on_device))?;
            call!(self.driver, cuMemPoolSetAttribute(*pool, RELEASE_THRESHOLD, &mut threshold))
        })?;
        Ok(*pool)
    }
}
