//! NVRTC, which turns CUDA C++ into machine code.

use super::driver::{Handle, call};
use super::library::{self, LibraryInfo, functions};
use crate::{Error, Result};
use std::ffi::{CString, c_char, c_int};
use std::ptr::null;
use std::sync::LazyLock;

functions!(Api in "NVRTC" {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetErrorString(c_int) -> *const c_char;
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
});

pub struct Nvrtc {
    api: Api,
    pub info: LibraryInfo,
}

pub fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::load);
    NVRTC.as_ref().map_err(Error::clone)
}

/// A program that is destroyed on drop.
struct Program<'a>(Handle, &'a Nvrtc);

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle came from `nvrtcCreateProgram`, and is destroyed only here.
        unsafe { (self.1.api.nvrtcDestroyProgram)(&mut self.0) };
    }
}

impl Nvrtc {
    fn load() -> Result<Self> {
        let (library, path) = library::find_for_driver("nvrtc", "nvidia-cuda-nvrtc")?;
        let mut nvrtc = Self { api: Api::load(library)?, info: LibraryInfo { path, version: (0, 0) } };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(nvrtc, nvrtcVersion(&mut major, &mut minor)) }?;
        nvrtc.info.version = (major as u32, minor as u32);
        // NVRTC opens this by bare name, which fails for a folder that is not on the library path.
        library::open(nvrtc.info.path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
        Ok(nvrtc)
    }

    fn check(&self, call: &'static str, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for any status.
        Err(unsafe { library::failure(call, (self.api.nvrtcGetErrorString)(status), false) })
    }

    /// Compiles to a cubin. PTX would not do: an older driver refuses a newer NVRTC's.
    pub fn compile(&self, source: &str, architecture: u32) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("generated text has no NUL");
        let (source, target) = (text(source), text(&format!("-arch=sm_{architecture}")));
        let options = [target.as_ptr(), c"-std=c++17".as_ptr()];
        let (mut handle, mut size) = (Handle::default(), 0);
        // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC gave.
        unsafe {
            call!(self, nvrtcCreateProgram(&mut handle, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()))?;
            let program = Program(handle, self);
            if (self.api.nvrtcCompileProgram)(program.0, options.len() as c_int, options.as_ptr()) != 0 {
                call!(self, nvrtcGetProgramLogSize(program.0, &mut size))?;
                let mut log = vec![0; size];
                call!(self, nvrtcGetProgramLog(program.0, log.as_mut_ptr()))?;
                let (log, (major, minor)) = (String::from_utf8_lossy(&log), self.info.version);
                let log = log.trim_end_matches(['\0', '\n']);
                let message = format!("NVRTC {major}.{minor} cannot build for sm_{architecture}: {log}");
                return Err(Error::Cuda { call: "nvrtcCompileProgram", message });
            }
            call!(self, nvrtcGetCUBINSize(program.0, &mut size))?;
            let mut cubin = vec![0; size];
            call!(self, nvrtcGetCUBIN(program.0, cubin.as_mut_ptr()))?;
            Ok(cubin)
        }
    }
}
