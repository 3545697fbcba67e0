//! Lays regions out in a caller's workspace.

use crate::{Error, Result};

/// Every region starts at a multiple of this, whatever the workspace's own address.
const ALIGNMENT: usize = 128;
/// No machine has this much memory, and sums of such sizes cannot overflow.
const LIMIT: usize = isize::MAX as usize / 2;

/// Hands out regions one after another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Regions {
    end: usize,
}

/// A part of the workspace.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    offset: usize,
    bytes: usize,
}

impl Regions {
    /// Adds a region whose size in bytes is the product of `factors`.
    pub fn add(&mut self, factors: &[usize]) -> Result<Region> {
        let bytes = factors.iter().copied().fold(1, usize::saturating_mul);
        if bytes > LIMIT - self.end.min(LIMIT) {
            let expected = format!("one whose workspace is under {LIMIT} bytes");
            return Err(Error::invalid("problem", "sizes that no memory can hold", expected));
        }
        let region = Region { offset: self.end, bytes };
        self.end += bytes.next_multiple_of(ALIGNMENT);
        Ok(region)
    }

    /// Where the next region would start.
    #[cfg(feature = "cuda")]
    pub fn end(&self) -> usize {
        self.end
    }

    /// The largest region that would keep the workspace within `limit`.
    #[cfg(feature = "cuda")]
    pub fn room(&self, limit: usize) -> usize {
        limit.saturating_sub(self.size()) / ALIGNMENT * ALIGNMENT
    }

    /// The workspace that the regions so far need, with room to align them.
    pub fn size(&self) -> usize {
        self.end + ALIGNMENT
    }
}

impl Region {
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// The region's address in the workspace at `workspace`.
    pub fn within(self, workspace: usize) -> usize {
        workspace.next_multiple_of(ALIGNMENT) + self.offset
    }

    /// The region in the host workspace at `workspace`.
    ///
    /// # Safety
    ///
    /// The region must be the caller's alone while the slice lives, and any bits must be a valid `T`.
    pub unsafe fn slice<'a, T>(self, workspace: usize) -> &'a mut [T] {
        let first = std::ptr::with_exposed_provenance_mut(self.within(workspace));
        // SAFETY: regions are aligned for any element, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(first, self.bytes / size_of::<T>()) }
    }
}
