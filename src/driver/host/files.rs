//! The sparse memory files that hold the host backend's pages.
//!
//! All pools of a process share them, so that thousands of pools need one descriptor. There is a second file only
//! when the first has no room under the cap on a file's size. A page gets the lowest offset at which it fits, so
//! pages that are mapped side by side usually merge into one kernel mapping, far from `vm.max_map_count`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::process;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::errors::{check, last_error, os_error};
use super::pointer;
use crate::base::{Address, Bytes, Error, Result, Status, log};
use crate::driver::{PAGE, SharedPage};

/// This leaves the program most of the usual 1,024 descriptors, however low the cap on a file's size is.
const MOST_FILES: usize = 256;

/// Oldest first. A file closes when no device and no page holds it.
static FILES: Mutex<Vec<Weak<MemoryFile>>> = Mutex::new(Vec::new());
/// The files of imported pages by their inode numbers, so that each takes one descriptor however many pages it has.
static IMPORTED: Mutex<BTreeMap<u64, Weak<MemoryFile>>> = Mutex::new(BTreeMap::new());

pub struct MemoryFile {
    file: File,
    /// A forked child has the same file open, so only the process that made it may change it. For an imported
    /// file this is zero.
    process: u32,
    offsets: Mutex<Offsets>,
}

#[derive(Default)]
struct Offsets {
    length: u64,
    /// The end of each free run, by its start. The last run reaches past the end of the file.
    free: BTreeMap<u64, u64>,
}

/// A part of a memory file that reads as zeros at first. Dropping it gives back its memory and its offsets.
pub struct Extent {
    file: Arc<MemoryFile>,
    offset: u64,
    size: usize,
}

impl MemoryFile {
    /// The process's oldest file, which is created if there is none.
    pub fn shared() -> Result<Arc<Self>> {
        Self::find(|file| Ok(Some(file)))
    }

    /// Offers each file of this process to `accept`, until it takes one. The last offer is an empty file.
    fn find<T>(accept: impl Fn(Arc<Self>) -> Result<Option<T>>) -> Result<T> {
        let (mut files, process) = (FILES.lock(), process::id());
        files.retain(|file| file.upgrade().is_some_and(|file| file.process == process));
        for file in files.iter().filter_map(Weak::upgrade) {
            if let Some(accepted) = accept(file)? {
                return Ok(accepted);
            }
        }
        let full = || {
            let message = format!(
                "the host backend's files are full at {} each; raise ulimit -f",
                Bytes(file_size_cap() as usize)
            );
            Error::new(Status::OutOfMemory, message)
        };
        if files.len() == MOST_FILES {
            return Err(full());
        }
        let file = Self::create()?;
        files.push(Arc::downgrade(&file));
        accept(file)?.ok_or_else(full)
    }

    fn create() -> Result<Arc<Self>> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"gpuarena".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(last_error("create a memory file", 0));
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        let offsets = Mutex::new(Offsets { length: 0, free: BTreeMap::from([(0, u64::MAX)]) });
        Ok(Arc::new(Self { file, process: process::id(), offsets }))
    }

    /// `None` if no free run has `size` bytes below `cap`.
    fn take(self: Arc<Self>, size: usize, cap: u64) -> Result<Option<Extent>> {
        let mut offsets = self.offsets.lock();
        let fits = |(start, end): &(u64, u64)| cap.min(*end).saturating_sub(*start) >= size as u64;
        let Some((offset, run_end)) = offsets.free.iter().map(|(&start, &end)| (start, end)).find(fits)
        else {
            return Ok(None);
        };
        let end = offset + size as u64;
        if end > offsets.length {
            self.file.set_len(end).map_err(|error| os_error("create a page", size, &error))?;
            offsets.length = end;
        }
        offsets.free.remove(&offset);
        if end < run_end {
            offsets.free.insert(end, run_end);
        }
        drop(offsets);
        Ok(Some(Extent { file: self, offset, size }))
    }

    /// Zeroes a range and only then marks it free, so that no page ever shows another pool's bytes.
    fn give_back(&self, offset: u64, size: usize) -> Result<()> {
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: this changes only our own file, in a range that no other page has.
        let code = unsafe { libc::fallocate(self.file.as_raw_fd(), punch, offset as i64, size as i64) };
        check(code, "release a page", size)?;
        let (free, end) = (&mut self.offsets.lock().free, offset + size as u64);
        let before = free.range(..offset).next_back().filter(|&(_, &its_end)| its_end == offset);
        let start = before.map_or(offset, |(&its_start, _)| its_start);
        let end = free.remove(&end).unwrap_or(end);
        free.insert(start, end);
        Ok(())
    }
}

impl Extent {
    /// Creates the extents of a page, in order. There is only one, unless the page is larger than a file may be.
    pub fn of_page(size: usize) -> Result<Vec<Self>> {
        let cap = file_size_cap();
        let longest = (cap as usize / PAGE).max(1) * PAGE;
        let sizes = (0..size).step_by(longest).map(|start| longest.min(size - start));
        sizes.map(|size| MemoryFile::find(|file| file.take(size, cap))).collect()
    }

    pub fn export(&self) -> Result<SharedPage> {
        let file =
            self.file.file.try_clone().map_err(|error| os_error("export a page", self.size, &error))?;
        Ok(SharedPage { file: file.into(), offset: self.offset })
    }

    pub fn import(SharedPage { file, offset }: SharedPage, size: usize) -> Result<Self> {
        let (file, mut imported) = (File::from(file), IMPORTED.lock());
        let inode = file.metadata().map_err(|error| os_error("import a page", size, &error))?.ino();
        let file = imported.get(&inode).and_then(Weak::upgrade).unwrap_or_else(|| {
            let file = Arc::new(MemoryFile { file, process: 0, offsets: Mutex::default() });
            imported.retain(|_, file| file.strong_count() > 0);
            imported.insert(inode, Arc::downgrade(&file));
            file
        });
        Ok(Self { file, offset, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Maps the extent at `start`. It cannot be read or written yet.
    ///
    /// # Safety
    /// The caller owns that many addresses from `start`, and no Rust reference points into them.
    pub unsafe fn map(&self, start: Address) -> Result<()> {
        let (flags, file, offset) =
            (libc::MAP_SHARED | libc::MAP_FIXED, self.file.file.as_raw_fd(), self.offset as i64);
        // SAFETY: the caller's promise.
        let at = unsafe { libc::mmap(pointer(start), self.size, libc::PROT_NONE, flags, file, offset) };
        if at == libc::MAP_FAILED {
            return Err(last_error("map a page", self.size));
        }
        // Without these, a forked child would write into its parent's blocks, and a core dump would allocate every
        // untouched page. Both are only advice, so a refusal is not an error.
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            // SAFETY: neither changes the contents of the range just mapped.
            unsafe { libc::madvise(at, self.size, advice) };
        }
        Ok(())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.file.process == process::id()
            && let Err(error) = self.file.give_back(self.offset, self.size)
        {
            log::warn_under_lock(&error.to_string());
        }
    }
}

/// Returns `ulimit -f`. Growing a file past it kills the process with a signal.
fn file_size_cap() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur.min(i64::MAX as u64)
}
