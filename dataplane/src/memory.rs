//! Memory that may be shared with the kernel. All access to rings and frames goes through here.
#![expect(unsafe_code, reason = "the kernel reads and writes this memory too")]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;

use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions};
use zerocopy::{FromBytes, IntoBytes};

pub(crate) const CACHE_LINE: usize = 64;

/// Starts to load the cache line at `address`. Does nothing on processors other than x86-64.
#[inline(always)]
fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch of any address is harmless.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts to load `value` into the cache, but not what it points to.
#[inline(always)]
pub(crate) fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    // The last line is reached even if the value starts in the middle of the first.
    let lines = (size_of_val(value) + CACHE_LINE - align_of_val(value).min(CACHE_LINE))
        .div_ceil(CACHE_LINE);
    (0..lines).for_each(|line| prefetch_line(start.wrapping_add(line * CACHE_LINE)));
}

/// Starts to load the `items` of a collection, if they are so few that all are likely to be needed.
#[inline(always)]
pub(crate) fn prefetch_few<'a, T: 'a>(items: impl ExactSizeIterator<Item = &'a T>) {
    const FEW: usize = 4;
    if items.len() <= FEW {
        items.for_each(prefetch);
    }
}

/// A memory mapping whose parts pass between this process and the kernel. Every access is bounds-checked. Only the
/// mapping's owner knows which parts the kernel has, so borrowing a part is unsafe.
pub(crate) struct Shared(MmapRaw);

impl Shared {
    /// Maps `len` bytes of anonymous memory, which is only reserved until it is used.
    pub(crate) fn anonymous(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len).no_reserve_swap().map_anon()?.into()))
    }

    /// Maps a ring that the kernel has made for `socket`.
    pub(crate) fn of_socket(socket: &OwnedFd, offset: u64, len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().offset(offset).len(len).populate().map_raw(socket)?))
    }

    /// Resizes anonymous memory to `len` bytes. The mapping keeps its contents but may move, so the kernel must not
    /// know its address.
    pub(crate) fn grow(&mut self, len: usize) -> io::Result<()> {
        // SAFETY: no file backs the mapping, and `&mut self` rules out any borrow of its old address.
        unsafe { self.0.remap(len, RemapOptions::new().may_move(true)) }
    }

    /// Asks for ordinary pages from now on. Huge pages that are there already stay.
    pub(crate) fn avoid_huge_pages(&self) {
        // A kernel without huge pages refuses the advice, and does not need it.
        let _ = self.0.advise(Advice::NoHugePage);
    }

    /// Asks for huge pages for the first `len` bytes, where frames would miss the TLB one by one.
    pub(crate) fn prefer_huge_pages(&self, len: usize) {
        // A kernel without huge pages refuses the advice, which costs only speed.
        let _ = self.0.advise_range(Advice::HugePage, 0, len.min(self.0.len()));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// Starts to load the bytes at `offset` into the cache.
    #[inline(always)]
    pub(crate) fn prefetch(&self, offset: usize) {
        prefetch_line(self.0.as_ptr().wrapping_add(offset));
    }

    /// Returns the atomic word at `offset`, such as a ring index or a slot's status, which hands memory to or from the
    /// kernel.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU32 {
        let word = self.at(offset, size_of::<u32>()).cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned and lies in the mapping, which outlives the borrow. The kernel only loads and
        // stores the word whole.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// Returns a copy of the value at `offset`. It is garbage if the kernel is writing there.
    #[inline]
    pub(crate) fn read<T: FromBytes>(&mut self, offset: usize) -> T {
        let place = self.at(offset, size_of::<T>()).cast::<T>();
        assert!(place.is_aligned());
        // SAFETY: the place is aligned and in the mapping, no borrow of the mapping is alive, and any bytes are a `T`.
        unsafe { place.read_volatile() }
    }

    /// Writes `value` at `offset`.
    #[inline]
    pub(crate) fn write<T: IntoBytes>(&mut self, offset: usize, value: T) {
        let place = self.at(offset, size_of::<T>()).cast::<T>();
        assert!(place.is_aligned());
        // SAFETY: the place is aligned and in the mapping, no borrow of the mapping is alive, and a `T` has no padding.
        unsafe { place.write_volatile(value) }
    }

    /// Borrows `len` bytes at `offset`.
    ///
    /// # Safety
    ///
    /// While the borrow lasts, the kernel must not have these bytes, and none of them may be used as a [`Self::word`].
    #[inline]
    pub(crate) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the bytes lie in the mapping, and the caller rules out any write to them.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// Borrows `len` bytes at `offset` to change them.
    ///
    /// # Safety
    ///
    /// While the borrow lasts, the kernel must not have these bytes.
    #[inline]
    pub(crate) unsafe fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` rules out any other borrow of the mapping.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }

    /// Borrows two parts that do not overlap.
    ///
    /// # Safety
    ///
    /// While the borrows last, the kernel must have neither part.
    #[inline]
    pub(crate) unsafe fn pair(
        &mut self,
        a: Range<usize>,
        b: Range<usize>,
    ) -> (&mut [u8], &mut [u8]) {
        assert!(a.end <= b.start || b.end <= a.start);
        let [a, b] = [a, b].map(|part| {
            let start = self.at(part.start, part.len());
            // SAFETY: as in `bytes_mut`, and the two parts do not overlap.
            unsafe { std::slice::from_raw_parts_mut(start, part.len()) }
        });
        (a, b)
    }
}
