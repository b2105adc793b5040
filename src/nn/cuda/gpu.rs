//! One GPU with its loaded kernels.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction};
use cudarc::nvrtc::Ptx;

use super::context::{get_driver_version, open_context};
use super::launch::{KernelInfo, Launch};
use crate::error::{Context, Mismatch, Result, ensure};

/// The driver compiles this for any GPU of compute capability 8.0 or newer.
const AMPERE_PTX: &str = include_str!("../../../kernels/forward/sm_80.ptx");
/// These kernels run on one architecture only, so they are embedded as machine code, which needs no compilation.
const HOPPER_CUBIN: &[u8] = include_bytes!("../../../kernels/forward/sm_90a.cubin");
/// The first driver that has `wgmma` with u8 and s8 operands, and dependent launches in graphs.
const MIN_HOPPER_DRIVER_VERSION: i32 = 12_040;

/// A complete set of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSet {
    /// `wgmma` kernels with programmatic dependent launch, for compute capability 9.0 only.
    Hopper,
    /// `mma.sync` kernels, for compute capability 8.0 and newer.
    Ampere,
}

impl KernelSet {
    /// Returns the sets that GPU `ordinal` can run, fastest first.
    pub fn list_supported(ordinal: usize) -> Result<&'static [KernelSet]> {
        KernelSet::list_for_context(&*open_context(ordinal)?)
    }

    pub(super) fn list_for_context(context: &CudaContext) -> Result<&'static [KernelSet]> {
        let is_hopper = context.compute_capability()? == (9, 0) && get_driver_version()? >= MIN_HOPPER_DRIVER_VERSION;
        Ok(if is_hopper { &[KernelSet::Hopper, KernelSet::Ampere] } else { &[KernelSet::Ampere] })
    }

    /// Returns the names of the kernels.
    pub fn list_kernel_names(self) -> BTreeSet<&'static str> {
        let (image, prefix, terminator) = match self {
            // Each kernel has an ELF section.
            KernelSet::Hopper => (HOPPER_CUBIN, "\0.text.", b'\0'),
            KernelSet::Ampere => (AMPERE_PTX.as_bytes(), ".entry ", b'('),
        };
        let read_name =
            |start: usize| str::from_utf8(image[start + prefix.len()..].split(|&byte| byte == terminator).next()?).ok();
        memchr::memmem::find_iter(image, prefix).filter_map(read_name).collect()
    }
}

pub struct Kernel {
    pub name: &'static str,
    pub function: CudaFunction,
    pub info: KernelInfo,
}

/// A GPU on which one [`KernelSet`] is loaded.
pub struct Gpu {
    pub(super) context: Arc<CudaContext>,
    pub(super) kernel_set: KernelSet,
    pub(super) kernels: Vec<Arc<Kernel>>,
    pub(super) multiprocessor_count: u32,
    /// The first driver error, after which the GPU is not used.
    pub(super) failure: OnceLock<String>,
}

impl Gpu {
    /// Loads `kernel_set` on GPU `ordinal`, without checking the kernels.
    pub fn open(ordinal: usize, kernel_set: KernelSet) -> Result<Arc<Gpu>> {
        let context = open_context(ordinal)?;
        let image = match kernel_set {
            KernelSet::Hopper => Ptx::from_binary(HOPPER_CUBIN.to_vec()),
            KernelSet::Ampere => Ptx::from_src(AMPERE_PTX),
        };
        let module = context.load_module(image).context("cannot load the kernels")?;
        let stream = context.new_stream()?;
        let read_global = |name: &str| -> Result<Vec<u8>> {
            let bytes = stream.clone_dtoh(&module.get_global(name, &stream)?)?;
            stream.synchronize()?;
            Ok(bytes)
        };
        let launch_bytes: u32 = bytemuck::pod_read_unaligned(&read_global("launch_bytes")?);
        ensure!(
            launch_bytes as usize == size_of::<Launch>(),
            Internal,
            Mismatch::new("the kernels' argument size", size_of::<Launch>(), launch_bytes)
        );
        let load_kernel = |name| {
            let info: KernelInfo = bytemuck::pod_read_unaligned(&read_global(&format!("{name}_info"))?);
            let function = module.load_function(name)?;
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, info.shared_bytes as i32)?;
            Ok(Arc::new(Kernel { name, function, info }))
        };
        Ok(Arc::new(Gpu {
            kernels: kernel_set.list_kernel_names().into_iter().map(load_kernel).collect::<Result<_>>()?,
            multiprocessor_count: context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as u32,
            kernel_set,
            context,
            failure: OnceLock::new(),
        }))
    }

    /// Returns the device name, such as `cuda:0`.
    pub fn get_name(&self) -> String {
        format!("cuda:{}", self.context.ordinal())
    }

    /// Returns the product name, compute capability, memory and kernel set.
    pub fn format_description(&self) -> Result<String> {
        self.context.bind_to_thread()?;
        let (name, (major, minor)) = (self.context.name()?, self.context.compute_capability()?);
        let gigabytes = self.context.mem_get_info()?.1 / 1_000_000_000;
        Ok(format!("{name}, sm_{major}{minor}, {gigabytes} GB, {:?} kernels", self.kernel_set))
    }
}
