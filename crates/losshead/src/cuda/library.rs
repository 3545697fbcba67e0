//! Finds NVIDIA's shared libraries and binds their functions.

use super::lock;
use crate::{Error, Result};
use libloading::Library;
use std::env;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::Mutex;

/// A library that was found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// The name or path that it was opened by.
    pub path: PathBuf,
    /// Major and minor version.
    pub version: (u32, u32),
}

/// Declares a table of C functions that return a status, and `load`, which fills it.
macro_rules! functions {
    ($table:ident in $title:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> functions!(@result $($result)?),)*
        }

        impl $table {
            fn load(library: &'static libloading::Library) -> $crate::Result<Self> {
                Ok(Self {
                    // SAFETY: each declaration follows the vendor's header.
                    $($name: unsafe { $crate::cuda::library::symbol(library, $title, stringify!($name)) }?,)*
                })
            }
        }
    };
    (@result) => { std::ffi::c_int };
    (@result $result:ty) => { $result };
}
pub(super) use functions;

/// # Safety
///
/// `F` must be the type of the function.
pub unsafe fn symbol<F: Copy>(library: &'static Library, title: &str, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name) };
    found
        .map(|function| *function)
        .map_err(|_| Error::Unavailable(format!("{title} has no `{name}`: install one for CUDA 12 or 13")))
}

/// The error for a failed call. A refusal is a status by which the library turns a problem down.
///
/// # Safety
///
/// `text` must be a C string.
#[cold]
pub unsafe fn failure(call: &'static str, text: *const c_char, is_refusal: bool) -> Error {
    // SAFETY: the caller vouches for it.
    let error = Error::Cuda { call, message: unsafe { CStr::from_ptr(text) }.to_string_lossy().into() };
    if is_refusal { Error::Unsupported(error.to_string()) } else { error }
}

/// Opens a library for the life of the process.
pub fn open(name: impl AsRef<OsStr>) -> Option<&'static Library> {
    // SAFETY: NVIDIA's libraries have initialisers that may run at any time.
    let library = unsafe { Library::new(name.as_ref()) }.ok()?;
    Some(Box::leak(Box::new(library)))
}

#[cfg(unix)]
fn is_loaded(name: &str) -> bool {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.is_ok()
}

#[cfg(not(unix))]
fn is_loaded(_name: &str) -> bool {
    false
}

/// The file that a function was loaded from.
#[cfg(unix)]
pub fn file_of(function: *const c_void) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: zeros are a valid record. Success fills in a C string, which lasts while the library is loaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut found) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

#[cfg(not(unix))]
pub fn file_of(_function: *const c_void) -> Option<PathBuf> {
    None
}

/// The paths under `root` that match a pattern, the newest version first.
pub fn matches(root: &std::path::Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&root.to_string_lossy()));
    let mut paths: Vec<_> = glob::glob(&pattern).into_iter().flatten().flatten().collect();
    paths.reverse();
    paths
}

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names a folder of NVIDIA's pip packages, such as `site-packages/nvidia`. Libraries that are not
/// loaded yet are looked for there before anywhere else.
pub fn add_package_folder(folder: impl Into<PathBuf>) {
    lock(&PACKAGE_FOLDERS).push(folder.into());
}

/// Folders where toolkits and NVIDIA's pip packages keep their libraries.
fn folders() -> Vec<PathBuf> {
    let variables = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let search_path = env::var_os("PATH").unwrap_or_default();
    let prefixes = variables(["VIRTUAL_ENV", "CONDA_PREFIX"])
        .chain(env::split_paths(&search_path).filter_map(|bin| Some(bin.parent()?.to_owned())))
        .chain(env::home_dir().map(|home| home.join(".local")))
        .filter(|prefix| prefix.is_absolute());
    variables(["CUDA_HOME", "CUDA_PATH"])
        .filter(|toolkit| toolkit.is_absolute())
        .chain(matches("/usr/local".as_ref(), "cuda*"))
        .map(|toolkit| toolkit.join("lib64"))
        .chain(prefixes.flat_map(|prefix| matches(&prefix, "lib/python3*/*-packages/nvidia/*/lib")))
        .collect()
}

/// Opens the first of `names` that is, in this order: already in the process, in a package folder
/// that was named, on the system's library path, in a CUDA toolkit, or in a Python environment.
pub fn find(names: &[String]) -> Option<(&'static Library, PathBuf)> {
    let within = |folder: PathBuf| names.iter().map(move |name| folder.join(name));
    let loaded = names.iter().filter(|name| is_loaded(name)).map(PathBuf::from);
    let packages: Vec<_> = lock(&PACKAGE_FOLDERS).iter().flat_map(|folder| matches(folder, "*/lib")).collect();
    let elsewhere = names.iter().map(PathBuf::from).chain(std::iter::once_with(folders).flatten().flat_map(within));
    loaded.chain(packages.into_iter().flat_map(within)).chain(elsewhere).find_map(|path| Some((open(&path)?, path)))
}

/// Finds `lib{stem}` for the driver's major version or an older one, since it loads no newer machine code.
pub fn find_for_driver(stem: &str, package: &str) -> Result<(&'static Library, PathBuf)> {
    let newest = super::driver::driver().map_or(13, |driver| driver.info.version.0.min(13));
    let names: Vec<_> = (12..=newest).rev().map(|major| format!("lib{stem}.so.{major}")).collect();
    find(&names).ok_or_else(|| {
        let suffix = if newest == 12 { "-cu12" } else { "" };
        Error::Unavailable(format!(
            "{} was not found: install the CUDA toolkit, or run `pip install {package}{suffix}` in the \
             active Python environment",
            names.join(" or ")
        ))
    })
}
