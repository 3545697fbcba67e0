//! Huge pages for new host memory.

pub fn ask_for_huge_pages(_address: usize, _bytes: usize) {
    #[cfg(target_os = "linux")]
    if _bytes >= 4 << 20 {
        const HUGE_PAGE: usize = 2 << 20;
        let first = _address.next_multiple_of(HUGE_PAGE);
        // SAFETY: the range is within the buffer, and this advice changes no contents.
        unsafe {
            libc::madvise(first as *mut _, (_address + _bytes - first) / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
    }
}
